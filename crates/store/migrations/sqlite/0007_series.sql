-- The means of an allocation's or a queue's figures over one step, as JSON.
CREATE TABLE series (
    subject TEXT NOT NULL,
    step BIGINT NOT NULL,
    start BIGINT NOT NULL,
    covered BIGINT NOT NULL,
    figures TEXT NOT NULL,
    PRIMARY KEY (subject, step, start)
);
CREATE INDEX series_by_age ON series (step, start);
