-- One row. Each server that opens the database takes the next epoch, and every write checks it.
CREATE TABLE leader (
    epoch BIGINT NOT NULL,
    -- Tells this database's logs and workers from those of one that it replaced.
    instance TEXT NOT NULL,
    last_serial BIGINT NOT NULL
);
INSERT INTO leader VALUES (0, lower(hex(randomblob(4))), 0);

CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE nodes (
    id INTEGER PRIMARY KEY,
    status TEXT NOT NULL
);

-- What never changes about a job. An array has one row.
CREATE TABLE submissions (
    serial INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    user_name TEXT NOT NULL,
    workspace TEXT NOT NULL,
    allocation TEXT NOT NULL,
    queue TEXT NOT NULL,
    spec TEXT NOT NULL,
    request TEXT NOT NULL,
    idempotency_key TEXT
);
CREATE UNIQUE INDEX submissions_by_key ON submissions (user_name, idempotency_key) WHERE idempotency_key IS NOT NULL;

-- Environment values, apart from everything that is shown.
CREATE TABLE secrets (
    serial INTEGER PRIMARY KEY,
    stated TEXT NOT NULL,
    inherited TEXT
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    serial BIGINT NOT NULL,
    state TEXT NOT NULL,
    ended_at BIGINT,
    job TEXT NOT NULL
);
CREATE INDEX jobs_live ON jobs (id) WHERE ended_at IS NULL;

-- Append only.
CREATE TABLE history (
    sequence INTEGER PRIMARY KEY,
    at BIGINT NOT NULL,
    change TEXT NOT NULL
);
