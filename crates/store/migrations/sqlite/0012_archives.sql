-- Snapshots, and the outputs of pods.
CREATE TABLE archives (
    id BIGINT PRIMARY KEY,
    -- Null while it is written, and once it is being removed.
    name TEXT UNIQUE,
    -- The submission whose outputs it holds.
    serial BIGINT,
    pieces BIGINT NOT NULL,
    -- It is kept for a while after this time, even if no job uses it.
    touched BIGINT NOT NULL
);
CREATE TABLE archive_pieces (
    archive BIGINT NOT NULL,
    number BIGINT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (archive, number)
);

-- The name of the archive that it runs.
ALTER TABLE submissions ADD COLUMN snapshot TEXT;
CREATE INDEX submissions_by_snapshot ON submissions (snapshot) WHERE snapshot IS NOT NULL;

-- In milliseconds, for a job that needs a client attached.
ALTER TABLE submissions ADD COLUMN detach_timeout BIGINT;
CREATE INDEX submissions_with_clients ON submissions (serial) WHERE detach_timeout IS NOT NULL;

-- When each part of the piece was written, and to which stream.
ALTER TABLE logs ADD COLUMN marks BLOB;
