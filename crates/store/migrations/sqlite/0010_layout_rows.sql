-- The configuration, with a row for each node, allocation, term, queue, workspace, instance type and link.
CREATE TABLE layout (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (kind, name)
);

-- How a node has been divided among queues from a moment on. Bills are worked out from these, so they never expire.
CREATE TABLE ownership (
    sequence INTEGER PRIMARY KEY,
    node BIGINT NOT NULL,
    since BIGINT NOT NULL,
    slices TEXT NOT NULL
);

-- Each state that a job has entered.
CREATE TABLE events (
    sequence INTEGER PRIMARY KEY,
    at BIGINT NOT NULL,
    job BIGINT NOT NULL,
    queue BIGINT NOT NULL,
    state TEXT NOT NULL,
    attempt BIGINT NOT NULL,
    outcome TEXT,
    waited BIGINT
);

ALTER TABLE leader ADD COLUMN last_commit BIGINT NOT NULL DEFAULT 0;

-- The first leader fills `layout` and `ownership`, and drops `history`. See upgrade.rs.
