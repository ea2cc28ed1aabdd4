-- The application master that started it.
ALTER TABLE submissions ADD COLUMN parent BIGINT;
