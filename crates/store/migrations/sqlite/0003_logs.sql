-- The output of pods, in pieces. The local executor keeps its logs in files.
CREATE TABLE logs (
    job BIGINT NOT NULL,
    attempt BIGINT NOT NULL,
    worker BIGINT NOT NULL,
    -- How many bytes come before this piece.
    start BIGINT NOT NULL,
    -- Tells the executor where to go on reading.
    bookmark TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (job, attempt, worker, start)
);
