# Greenplum 7 with madgpu. The same image serves the coordinator and the segment hosts.
FROM woblerr/greenplum:7.1.0

# The image has plpython3u, but not the library that it loads. Its ssh keys are public, so they go.
# Ubuntu drops superseded versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libpython3.10 python3-venv \
    && rm -rf /var/lib/apt/lists/* /home/gpadmin/.ssh/id_rsa* /etc/ssh/ssh_host_* \
    && python3 -m venv /opt/madgpu \
    && install -d -o gpadmin -g gpadmin -m 0700 /var/lib/madgpu

ARG MADGPU_EXTRAS=jax
COPY pyproject.toml README.md /usr/src/madgpu/
COPY sql /usr/src/madgpu/sql
COPY madgpu /usr/src/madgpu/madgpu
COPY tests/helpers/madgpu_test_objects.py /opt/madgpu/lib/python3.10/site-packages/
RUN --mount=type=cache,target=/root/.cache/pip \
    /opt/madgpu/bin/pip install "/usr/src/madgpu[${MADGPU_EXTRAS}]" \
    && /opt/madgpu/bin/madgpu install --allow-package madgpu_test_objects \
        --pg-config /usr/local/greenplum-db/bin/pg_config --run-dir /var/lib/madgpu

COPY --chmod=644 docker/hosts /tmp/hostfile_gpinitsystem
COPY --chmod=755 docker/create-extension.sh /docker-entrypoint-initdb.d/
COPY --chmod=755 docker/entrypoint /usr/local/bin/madgpu-entrypoint

# The user stays root: the image's own entrypoint starts sshd, then becomes gpadmin.
ENTRYPOINT ["/usr/local/bin/madgpu-entrypoint"]
CMD ["/start_gpdb.sh"]
