-- Format 1. Numbers, hashes and names, and never a prompt or an answer: forks can read the Actions cache.

CREATE TABLE runs (
    number INTEGER PRIMARY KEY,  -- In the order of recording
    id TEXT NOT NULL UNIQUE,
    label TEXT NOT NULL,  -- Empty for none
    started_at TEXT NOT NULL,  -- ISO 8601, UTC
    git_commit TEXT,
    level TEXT NOT NULL,
    exit_code INTEGER NOT NULL,
    calls INTEGER NOT NULL,
    cost_usd REAL,
    cost_known_calls INTEGER NOT NULL,
    cost_estimated INTEGER NOT NULL
);

CREATE INDEX runs_by_label ON runs (label, number);

CREATE TABLE series (
    id INTEGER PRIMARY KEY,
    label TEXT NOT NULL,
    probe TEXT NOT NULL,
    target TEXT NOT NULL,
    UNIQUE (label, probe, target)
);

CREATE TABLE results (
    series INTEGER NOT NULL REFERENCES series (id),
    run INTEGER NOT NULL REFERENCES runs (number),
    level TEXT NOT NULL,
    suite_level TEXT NOT NULL,  -- Of the test across the target's probes
    moved TEXT NOT NULL,  -- JSON: [[signal, kind, level], ...]
    settled INTEGER NOT NULL,
    samples INTEGER NOT NULL,
    p_value REAL,
    drift_p_value REAL,
    effect REAL,
    baseline_version INTEGER,
    baseline_digest TEXT,
    -- The most common value among the run's answers:
    model_id TEXT,
    fingerprint TEXT,
    gateway TEXT,
    prompt_tokens INTEGER,
    sources_digest TEXT,
    PRIMARY KEY (series, run)
) WITHOUT ROWID;

CREATE TABLE readings (
    series INTEGER NOT NULL REFERENCES series (id),
    run INTEGER NOT NULL REFERENCES runs (number),
    signal TEXT NOT NULL,
    observed REAL,
    baseline REAL,
    low REAL,
    high REAL,
    floored INTEGER NOT NULL,
    z REAL,
    PRIMARY KEY (series, run, signal)
) WITHOUT ROWID;

-- Detector state after the last run of each series.
CREATE TABLE memories (
    series INTEGER NOT NULL REFERENCES series (id),
    run INTEGER NOT NULL REFERENCES runs (number),
    baseline_digest TEXT NOT NULL,
    memory TEXT NOT NULL,  -- JSON
    PRIMARY KEY (series, run)
) WITHOUT ROWID;

-- Incidents, model check state and mutes, as JSON.
CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL);
