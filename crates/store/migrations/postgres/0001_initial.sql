-- The tables that SQLite has too are described in its migrations.

CREATE TABLE leader (
    epoch BIGINT NOT NULL,
    instance TEXT NOT NULL,
    last_serial BIGINT NOT NULL
);
INSERT INTO leader VALUES (0, substr(md5(random()::text), 1, 8), 0);

-- One row, apart from `leader` so that a long commit does not hold up a renewal.
CREATE TABLE lease (
    epoch BIGINT NOT NULL,
    until TIMESTAMPTZ NOT NULL,
    -- Where standbys pass their clients on to.
    address TEXT NOT NULL
);
INSERT INTO lease VALUES (0, '-infinity', '');

-- The hash of each server's administrator token, so that whichever leads accepts them all.
CREATE TABLE server_tokens (
    server TEXT PRIMARY KEY,
    hash TEXT NOT NULL
);

CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE nodes (
    id BIGINT PRIMARY KEY,
    status TEXT NOT NULL
);

CREATE TABLE submissions (
    serial BIGINT PRIMARY KEY,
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

CREATE TABLE secrets (
    serial BIGINT PRIMARY KEY,
    stated TEXT NOT NULL,
    inherited TEXT
);

CREATE TABLE jobs (
    id BIGINT PRIMARY KEY,
    serial BIGINT NOT NULL,
    state TEXT NOT NULL,
    ended_at BIGINT,
    job TEXT NOT NULL
);
CREATE INDEX jobs_live ON jobs (id) WHERE ended_at IS NULL;

CREATE TABLE history (
    sequence BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at BIGINT NOT NULL,
    change TEXT NOT NULL
);

CREATE TABLE lore (
    topic TEXT PRIMARY KEY,
    lesson TEXT NOT NULL
);

CREATE TABLE logs (
    job BIGINT NOT NULL,
    attempt BIGINT NOT NULL,
    worker BIGINT NOT NULL,
    start BIGINT NOT NULL,
    bookmark TEXT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (job, attempt, worker, start)
);
