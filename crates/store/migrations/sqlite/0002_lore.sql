-- What queues remember of jobs that have gone: the mix of their shapes, and each workspace's and user's past use.
CREATE TABLE lore (
    topic TEXT PRIMARY KEY,
    lesson TEXT NOT NULL
);
