-- What the server keeps beside the cell: users, tokens, notebooks and the like, as JSON.
CREATE TABLE records (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (kind, name)
);

-- Who changed what. Append only.
CREATE TABLE audit (
    sequence INTEGER PRIMARY KEY,
    at BIGINT NOT NULL,
    user_name TEXT NOT NULL,
    deed TEXT NOT NULL
);

CREATE INDEX history_layouts ON history (sequence, at) WHERE substr(change, 1, 10) = '{"layout":';
