-- Background jobs and fair shares: see "Background jobs" in docs/architecture.md.

DO $$
DECLARE
    is_spread boolean := to_regclass('madgpu._routes') IS NOT NULL;
    by_id text := CASE WHEN is_spread THEN 'WITH (appendonly = false) DISTRIBUTED BY (id)' END;
    copied text := CASE WHEN is_spread THEN 'WITH (appendonly = false) DISTRIBUTED REPLICATED' END;
    report text := 'epoch integer, epochs integer, progress json, notices text[]';
BEGIN
    IF to_regclass('madgpu.role_settings') IS NOT NULL THEN
        RETURN;
    END IF;
    EXECUTE format(
        'CREATE TABLE madgpu.role_settings (role text PRIMARY KEY, settings jsonb NOT NULL) %s',
        copied
    );
    PERFORM pg_extension_config_dump('madgpu.role_settings', '');

    -- Users only ever insert into these tables, so one user's transaction never blocks another's,
    -- even on Greenplum.
    EXECUTE format($table$
        CREATE TABLE madgpu._submissions (
            id bigserial PRIMARY KEY,
            role oid NOT NULL CHECK (pg_get_userbyid(role) = current_user),
            statement text NOT NULL,
            search_path text NOT NULL,
            retries integer NOT NULL CHECK (retries BETWEEN 0 AND 100),
            priority integer NOT NULL CHECK (priority BETWEEN -1000 AND 1000),
            submitted_at timestamptz NOT NULL DEFAULT now()
        ) %s
    $table$, by_id);

    -- The primary key lets a submission end only once. A row whose role is not the submitter's is
    -- ignored.
    EXECUTE format($table$
        CREATE TABLE madgpu._outcomes (
            id bigint,
            role oid CHECK (pg_has_role(role, 'USAGE') IS TRUE),
            state text NOT NULL CHECK (state IN ('done', 'failed', 'cancelled')),
            result jsonb,
            error text,
            %s,
            finished_at timestamptz NOT NULL,
            PRIMARY KEY (id, role)
        ) %s
    $table$, report, by_id);

    -- Only runners write to this table. An excused attempt is one that ended because its runner was
    -- stopped or because it lost a GPU, and it does not count against the retries.
    EXECUTE format($table$
        CREATE TABLE madgpu._progress (
            id bigint PRIMARY KEY,
            attempts integer NOT NULL,
            excused integer NOT NULL DEFAULT 0,
            pid integer,
            error text,
            %s,
            started_at timestamptz NOT NULL
        ) %s
    $table$, report, by_id);
END
$$;

-- Greenplum 6 lets a role draw from a sequence only if it may also set it. A user could then make
-- other users' ids collide or run out. So on Greenplum 6 the ids come from a counter that only goes
-- up.
CREATE OR REPLACE FUNCTION madgpu._count_submission(highest bigint)
RETURNS bigint STRICT LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].count_submission(highest)
$$;

-- The counter is a file, which a standby lacks when it takes over. The loop then advances the
-- counter past the highest id in the table.
CREATE OR REPLACE FUNCTION madgpu._submission_id() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    highest bigint := COALESCE((SELECT pg_catalog.max(id) FROM madgpu._submissions), 0);
    number bigint;
BEGIN
    LOOP
        number := madgpu._count_submission(highest);
        IF pg_catalog.int8gt(number, highest) THEN
            RETURN number;
        END IF;
    END LOOP;
END
$$;

DO $$
BEGIN
    IF EXISTS (
        SELECT 1 FROM pg_attribute
        WHERE attrelid = 'madgpu._submissions'::regclass AND attname = 'login'
    ) THEN
        RETURN;
    END IF;
    ALTER TABLE madgpu._submissions
        -- The role that had logged in, if it submitted as another role.
        ADD login oid CHECK (
            pg_get_userbyid(login) = session_user OR pg_has_role(login, role, 'MEMBER')
        ),
        -- The submitter's own values of the server's settings, by name.
        ADD settings json,
        -- True if submit was given no priority, so that the role's applies, whatever it is by then.
        ADD follows_role boolean;
    -- Every user reads this column, and clients fail on some of the times that a user could write
    -- into it, such as infinity.
    ALTER TABLE madgpu._outcomes
        ADD CHECK (finished_at BETWEEN '2000-01-01' AND '9000-01-01') NOT VALID;
    IF current_setting('server_version_num')::integer < 90500 THEN
        ALTER TABLE madgpu._submissions ALTER id SET DEFAULT madgpu._submission_id();
        DROP SEQUENCE madgpu._submissions_id_seq;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION madgpu._enqueue(
    submitter oid, sql text, schemas text, most_retries integer, own_priority integer,
    own_login oid DEFAULT NULL, own_settings json DEFAULT NULL, is_roles boolean DEFAULT false
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    number bigint;
BEGIN
    INSERT INTO madgpu._submissions (
        role, statement, search_path, retries, priority, login, settings, follows_role
    ) VALUES (
        submitter, sql, schemas, most_retries, own_priority, own_login, own_settings, is_roles
    ) RETURNING id INTO number;
    RETURN number;
END
$$;

-- Records how a submission ended. Returns false if it had already ended.
CREATE OR REPLACE FUNCTION madgpu._conclude(number bigint, submitter oid, ending text, cause text)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO madgpu._outcomes (id, role, state, error, finished_at)
    VALUES (number, submitter, ending, cause, pg_catalog.clock_timestamp());
    RETURN true;
EXCEPTION WHEN unique_violation THEN
    RETURN false;
END
$$;

-- Lists each running attempt as "role's oid/submission's id". An attempt leaves the list when its
-- connection ends, for whatever reason.
CREATE OR REPLACE VIEW madgpu._attempts AS
SELECT usesysid || '/' || split_part(application_name, ' ', 3) AS attempt FROM pg_stat_activity
WHERE datname = current_database() AND application_name LIKE 'madgpu submission %';

-- Every user sees who has submitted something, but only the submitter's role sees its contents.
CREATE OR REPLACE VIEW madgpu.submissions AS
SELECT s.id, pg_get_userbyid(s.role)::text AS username,
    CASE WHEN pg_has_role(s.role, 'USAGE') THEN s.statement END AS statement,
    COALESCE(o.state, CASE WHEN s.role || '/' || s.id = ANY (ARRAY(TABLE madgpu._attempts))
        THEN 'running' ELSE 'queued' END) AS state,
    COALESCE(p.attempts, 0) AS attempts,
    CASE WHEN pg_has_role(s.role, 'USAGE') THEN COALESCE(o.epoch, p.epoch) END AS epoch,
    CASE WHEN pg_has_role(s.role, 'USAGE') THEN COALESCE(o.epochs, p.epochs) END AS epochs,
    CASE WHEN pg_has_role(s.role, 'USAGE') THEN o.result END AS result,
    CASE WHEN NOT pg_has_role(s.role, 'USAGE') THEN NULL
        WHEN o.id IS NULL THEN p.error ELSE o.error END AS error,
    s.submitted_at, p.started_at, o.finished_at
FROM madgpu._submissions s
LEFT JOIN madgpu._outcomes o ON (o.id, o.role) = (s.id, s.role)
LEFT JOIN madgpu._progress p ON p.id = s.id;

CREATE OR REPLACE VIEW madgpu.submission_details AS
SELECT s.id, s.role AS role_id, s.priority, s.retries,
    CASE WHEN o.id IS NULL THEN p.pid END AS pid,
    CASE WHEN pg_has_role(s.role, 'USAGE') THEN COALESCE(o.progress, p.progress) END AS progress,
    CASE WHEN pg_has_role(s.role, 'USAGE') THEN COALESCE(o.notices, p.notices) END AS notices,
    COALESCE(s.login, s.role) AS login_id
FROM madgpu._submissions s
LEFT JOIN madgpu._outcomes o ON (o.id, o.role) = (s.id, s.role)
LEFT JOIN madgpu._progress p ON p.id = s.id;

CREATE OR REPLACE FUNCTION madgpu.submit(statement text, options jsonb DEFAULT '{}')
RETURNS bigint LANGUAGE sql AS $$
SELECT (madgpu._call('submit', pg_catalog.json_build_object(
    'statement', statement, 'options', options::pg_catalog.text
))).value::bigint
$$;

CREATE OR REPLACE FUNCTION madgpu.wait(id bigint, seconds double precision DEFAULT NULL)
RETURNS text LANGUAGE sql AS $$
SELECT (madgpu._call('wait', pg_catalog.json_build_object(
    'number', id, 'seconds', seconds::pg_catalog.text
))).value
$$;

CREATE OR REPLACE FUNCTION madgpu.cancel(id bigint) RETURNS boolean LANGUAGE sql AS $$
SELECT (madgpu._call('cancel', pg_catalog.json_build_object('number', id))).value::boolean
$$;

-- An attempt's first statement. The runner calls it in a DO block, which no resource queue holds up.
CREATE OR REPLACE FUNCTION madgpu._begin_attempt(id bigint) RETURNS void LANGUAGE sql AS $$
SELECT NULL::pg_catalog.void FROM madgpu._call('_begin_attempt', pg_catalog.json_build_object(
    'number', id
))
$$;

CREATE OR REPLACE FUNCTION madgpu._sweep(unfinished bigint[]) RETURNS void LANGUAGE sql AS $$
SELECT NULL::pg_catalog.void FROM madgpu._call('_sweep', pg_catalog.json_build_object(
    'unfinished', unfinished
))
$$;

CREATE OR REPLACE FUNCTION madgpu.configure_role(role text, settings jsonb)
RETURNS void LANGUAGE sql AS $$
SELECT NULL::pg_catalog.void FROM madgpu._call('configure_role', pg_catalog.json_build_object(
    'role', role, 'settings', settings::pg_catalog.text
))
$$;

CREATE OR REPLACE FUNCTION madgpu._usage()
RETURNS TABLE (
    job_id bigint, username text, model text, state text, gpu_seconds double precision,
    cpu_seconds double precision, waited_seconds double precision, started_at timestamptz,
    finished_at timestamptz, gpu_uuids text[]
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((SELECT madgpu._rows('_usage'))) AS (
    job_id bigint, username pg_catalog.text, model pg_catalog.text, state pg_catalog.text,
    gpu_seconds double precision, cpu_seconds double precision, waited_seconds double precision,
    started_at pg_catalog.timestamptz, finished_at pg_catalog.timestamptz,
    gpu_uuids pg_catalog.text[]
)
$$;

CREATE OR REPLACE VIEW madgpu.usage AS SELECT * FROM madgpu._usage();
