#!/usr/bin/env bash
# The coordinator runs this once, after it has initialized and restarted the cluster.
set -euo pipefail

sql() {
    psql --no-psqlrc --set=ON_ERROR_STOP=1 --set=gpus="$SIMULATED_GPUS_PER_HOST" --dbname="$1"
}

sql template1 <<'SQL'
CREATE EXTENSION IF NOT EXISTS plpython3u;
SQL

sql "$GREENPLUM_DATABASE_NAME" <<'SQL'
CREATE EXTENSION madgpu CASCADE;
SELECT madgpu.configure_host('*', jsonb_build_object('simulated_gpus', :gpus)) WHERE :gpus > 0;
SQL

# The runner logs in as each submitter. The socket is within this container, which has no other user.
data=$(psql --no-psqlrc --no-align --tuples-only --dbname=template1 --command='SHOW data_directory')
sed -i '1i local all all trust' "$data/pg_hba.conf"
sql template1 <<<'SELECT pg_reload_conf();'

# The health check waits for this, because the server accepts connections well before.
touch /data/madgpu-ready
