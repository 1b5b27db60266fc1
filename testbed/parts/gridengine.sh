# Grid Engine on one host, with 8 slots, the parallel environment `smp`, the project `lab`, and
# 2 pretend GPUs. Its queues are `main`, and `short`: 2 slots for 10 minutes, where a job is not
# told which GPUs are its own.
gridengine_needs=net
GRIDENGINE=$RUN/var/lib/gridengine # Inside, that is Debian's place for it; so `login` has it too.
GRIDENGINE_FILES=/usr/share/gridengine

gridengine_install() {
    local packages=(gridengine-master gridengine-exec gridengine-client netbase)
    # They need something that sends mail. apt would choose Exim, which is a daemon.
    [[ -e /usr/sbin/sendmail ]] || packages+=(dma)
    # Make no cluster of the machine itself.
    debconf-set-selections <<<"gridengine-common shared/gridengineconfig boolean false"
    apt_install "${packages[@]}"
}

tb_gridengine() { inside SGE_ROOT="$GRIDENGINE" SGE_CELL=default "$@"; }

gridengine_up() {
    [[ -f $GRIDENGINE/spooled ]] || gridengine_make_cell
    # SGE_ND keeps a daemon in the foreground, where the qmaster prints at every scheduling run.
    daemon qmaster env SGE_ROOT="$GRIDENGINE" SGE_ND=1 sh -c 'exec sge_qmaster >/dev/null'
    wait_for qmaster tb_gridengine qconf -sh
    [[ -f $GRIDENGINE/configured ]] || gridengine_configure
    daemon execd env SGE_ROOT="$GRIDENGINE" SGE_ND=1 sge_execd
    wait_for execd gridengine_ready
}

gridengine_make_cell() {
    local common=$GRIDENGINE/default/common tools=/usr/lib/gridengine
    local spool="$common;$GRIDENGINE/qmaster"
    rm -rf "$GRIDENGINE"
    mkdir -p "$common" "$GRIDENGINE"/{qmaster/job_scripts,execd}
    cp -a /var/lib/gridengine/{bin,lib,utilbin} "$GRIDENGINE"
    ln -s $GRIDENGINE_FILES/util "$GRIDENGINE/util"
    # A client must be known by its host name, which is the machine's own under `testbed exec`.
    echo localhost >"$common/act_qmaster"
    echo "localhost testbed $HOSTNAME" >"$common/host_aliases"
    gridengine_change <$GRIDENGINE_FILES/default-bootstrap >"$common/bootstrap" \
        admin_user=none ignore_fqdn=true qmaster_spool_dir="$GRIDENGINE/qmaster" \
        spooling_method=classic spooling_lib=libspoolc spooling_params="$spool"
    gridengine_change <$GRIDENGINE_FILES/default-configuration >"$GRIDENGINE/global" \
        execd_spool_dir="$GRIDENGINE/execd" mailer=/bin/true min_uid=0 min_gid=0 \
        execd_params=ENABLE_ADDGRP_KILL=true
    sed -i /^conf_version/d "$GRIDENGINE/global" # It would be spooled twice, which fails a restart.
    quietly tb_gridengine $tools/spoolinit classic libspoolc "$spool" init
    quietly tb_gridengine $tools/spooldefaults configuration "$GRIDENGINE/global"
    quietly tb_gridengine $tools/spooldefaults complexes $GRIDENGINE_FILES/util/resources/centry
    quietly tb_gridengine $tools/spooldefaults usersets $GRIDENGINE_FILES/util/resources/usersets
    quietly tb_gridengine $tools/spooldefaults managers root
    touch "$GRIDENGINE/spooled"
}

# gridengine_change NAME=VALUE...: copy a configuration from stdin, with these values.
gridengine_change() {
    local pair edits=()
    for pair; do edits+=(-e "s|^${pair%%=*}\s.*|${pair%%=*} ${pair#*=}|"); done
    sed "${edits[@]}"
}

# gridengine_load OPTION: give qconf the configuration on stdin.
gridengine_load() {
    cat >"$GRIDENGINE/draft"
    quietly tb_gridengine qconf "$1" "$GRIDENGINE/draft"
}

gridengine_configure() {
    quietly tb_gridengine qconf -as localhost
    # By default a job may wait 15 s before it is scheduled.
    tb_gridengine qconf -ssconf | gridengine_change schedule_interval=0:0:1 flush_submit_sec=1 \
        flush_finish_sec=1 job_load_adjustments=NONE queue_sort_method=seqno |
        gridengine_load -Msconf
    { tb_gridengine qconf -sc && echo "gpu gpu INT <= YES JOB 0 0"; } | gridengine_load -Mc
    gridengine_load -Ap <$GRIDENGINE_FILES/util/resources/pe/smp
    printf '%s\n' "name lab" "oticket 0" "fshare 0" "acl NONE" "xacl NONE" | gridengine_load -Aprj
    gridengine_gpu_scripts
    gridengine_queue qname=main seq_no=0 slots=8 \
        prolog="$GRIDENGINE/prolog" epilog="$GRIDENGINE/epilog"
    gridengine_queue qname=short seq_no=1 slots=2 h_rt=0:10:0
    quietly tb_gridengine qconf -mattr exechost complex_values slots=8,gpu=2 localhost
    touch "$GRIDENGINE/configured"
}

# Grid Engine only counts GPUs. As at many sites, a prolog chooses them and an epilog frees them.
gridengine_gpu_scripts() {
    mkdir -p "$GRIDENGINE/gpus"
    install /dev/stdin "$GRIDENGINE/prolog" <<'SCRIPT'
#!/bin/sh
PATH=/usr/lib/gridengine:/usr/bin # Debian's wrappers are slow.
wanted=$(qstat -j "$JOB_ID" 2>&1 | sed -n 's/^hard resource_list:.*gpu=\([0-9]*\).*/\1/p')
for gpu in 0 1; do
    [ "${wanted:-0}" -gt 0 ] || break
    ln -sT "$SGE_JOB_SPOOL_DIR" "$SGE_ROOT/gpus/$gpu" 2>/dev/null || continue
    taken=${taken:+$taken,}$gpu
    wanted=$((wanted - 1))
done
echo "CUDA_VISIBLE_DEVICES=$taken" >>"$SGE_JOB_SPOOL_DIR/environment"
SCRIPT
    install /dev/stdin "$GRIDENGINE/epilog" <<'SCRIPT'
#!/bin/sh
/usr/bin/find "$SGE_ROOT/gpus" -lname "$SGE_JOB_SPOOL_DIR" -delete
SCRIPT
}

# The real cores are fewer than the slots, so a high load must not close a queue.
gridengine_queue() {
    tb_gridengine qconf -sq | gridengine_change "$@" hostlist=localhost pe_list=smp \
        load_thresholds=NONE notify=0:0:5 | gridengine_load -Aq
}

# A queue has no state unless something is wrong with it.
gridengine_ready() {
    [[ $(tb_gridengine timeout 5 qhost -q -xml | grep -c "'state_string'><") == 2 ]]
}

gridengine_env() { exports SGE_ROOT="$GRIDENGINE" TESTBED_GRIDENGINE="$GRIDENGINE"; }
