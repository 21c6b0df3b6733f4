-- In a new installation, only members of madgpu_user may use the extension. The role belongs to the
-- whole server, so another database may have created it already.
DO $$
BEGIN
    IF current_setting('madgpu.earlier_functions') <> '{}' THEN
        RETURN;
    END IF;
    IF NOT EXISTS (SELECT 1 FROM pg_roles WHERE rolname = 'madgpu_user') THEN
        CREATE ROLE madgpu_user NOLOGIN;
    END IF;
    REVOKE ALL ON SCHEMA madgpu FROM PUBLIC;
    REVOKE ALL ON ALL FUNCTIONS IN SCHEMA madgpu FROM PUBLIC;
    REVOKE ALL ON ALL TABLES IN SCHEMA madgpu FROM PUBLIC;
    GRANT USAGE ON SCHEMA madgpu TO madgpu_user;
    GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA madgpu TO madgpu_user;
    GRANT SELECT ON ALL TABLES IN SCHEMA madgpu TO madgpu_user;
    REVOKE ALL ON FUNCTION madgpu.configure_host(text, jsonb), madgpu.configure_role(text, jsonb),
        madgpu.drain(text, text, text, jsonb), madgpu.undrain(text, text) FROM madgpu_user;
END
$$;

-- An update keeps all existing grants. A new function gets the grants of the function that it
-- replaces or overloads, and the superusers' functions get those of configure_host. Any other new
-- function gets the grants of _load, which every user of madgpu needs.
DO $$
DECLARE
    earlier oid[] := current_setting('madgpu.earlier_functions');
    added record;
    granted record;
    outdated regprocedure;
BEGIN
    FOR added IN
        SELECT p.oid::regprocedure AS signature, proname FROM pg_proc p
        JOIN pg_namespace n ON n.oid = pronamespace
        WHERE nspname = 'madgpu' AND p.oid <> ALL (earlier) AND earlier <> '{}'
    LOOP
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', added.signature);
        FOR granted IN
            SELECT (aclexplode(coalesce(proacl, acldefault('f', proowner)))).* FROM (
                SELECT proacl, proowner FROM pg_proc WHERE oid = ANY (earlier)
                    AND proname::text IN (
                        added.proname || '_outdated', '_load',
                        CASE WHEN added.proname IN ('configure_role', 'drain', 'undrain')
                            THEN 'configure_host'
                            WHEN added.proname = 'export_onnx' THEN 'export_onnx' END
                    )
                ORDER BY proname = '_load' LIMIT 1
            ) AS model
        LOOP
            EXECUTE format(
                'GRANT EXECUTE ON FUNCTION %s TO %s %s',
                added.signature,
                CASE granted.grantee WHEN 0 THEN 'PUBLIC'
                    ELSE quote_ident(pg_get_userbyid(granted.grantee)) END,
                CASE WHEN granted.is_grantable THEN 'WITH GRANT OPTION' END
            );
        END LOOP;
    END LOOP;

    FOR outdated IN SELECT oid FROM pg_proc WHERE oid = ANY (earlier) AND proname ~ '_outdated$' LOOP
        EXECUTE format('DROP FUNCTION %s', outdated);
    END LOOP;
END
$$;

-- Each role that may call _load gets the privileges below on a new relation. All other privileges
-- on it are revoked, whatever the default privileges are.
DO $$
DECLARE
    earlier oid[] := current_setting('madgpu.earlier_relations');
    added record;
    grantee text;
    grantees text := $query$
        SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC'
            ELSE quote_ident(pg_get_userbyid(grantee)) END
        FROM aclexplode($1) WHERE grantee <> $2
    $query$;
    users aclitem[] := (
        SELECT coalesce(proacl, acldefault('f', proowner)) FROM pg_proc
        WHERE oid = 'madgpu._load'::regproc
    );
BEGIN
    FOR added IN
        SELECT c.oid::regclass AS name, relacl, relowner, privileges FROM (VALUES
            ('role_settings', 'SELECT'),
            ('submissions', 'SELECT'),
            ('submission_details', 'SELECT'),
            ('usage', 'SELECT'),
            ('gpu_timeline', 'SELECT'),
            ('_submissions', 'SELECT (id), INSERT (role, statement, search_path, retries, priority)'),
            ('_submissions_id_seq', 'USAGE'),
            ('_outcomes', 'INSERT'),
            ('_progress', NULL),
            ('_attempts', NULL)
        ) AS t(name, privileges)
        JOIN pg_class c ON relname = name JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = 'madgpu' AND c.oid <> ALL (earlier)
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM PUBLIC', added.name);
        FOR grantee IN EXECUTE grantees USING added.relacl, added.relowner LOOP
            EXECUTE format('REVOKE ALL ON %s FROM %s', added.name, grantee);
        END LOOP;
        CONTINUE WHEN added.privileges IS NULL;
        FOR grantee IN EXECUTE grantees USING users, added.relowner LOOP
            EXECUTE format('GRANT %s ON %s TO %s', added.privileges, added.name, grantee);
        END LOOP;
    END LOOP;

    -- Each role that may submit may also fill the columns that ALTER TABLE adds to _submissions.
    SELECT attacl, relowner INTO added FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE attrelid = 'madgpu._submissions'::regclass AND attname = 'statement';
    FOR grantee IN EXECUTE grantees USING added.attacl, added.relowner LOOP
        EXECUTE format(
            'GRANT INSERT (login, settings, follows_role) ON madgpu._submissions TO %s', grantee
        );
    END LOOP;
END
$$;
