# Sourced. A cgroup of our own in each hierarchy of cgroup v1, so that the machine's stay untouched.
make_cgroups() {
    local tasks name
    for tasks in /sys/fs/cgroup/*/tasks; do
        [[ -e $tasks ]] || continue
        mkdir "${tasks%/*}/$1"
        for name in cpuset.{cpus,mems}; do
            [[ ! -e ${tasks%/*}/$name ]] || cat "${tasks%/*}/$name" >"${tasks%/*}/$1/$name"
        done
    done
}

# in_namespaces GROUP UNSHARE_ARGUMENTS...: runs them, and then removes the cgroups GROUP.
in_namespaces() {
    group=$1
    make_cgroups "$group"
    setpriv --pdeathsig KILL unshare --pid --kill-child --mount-proc "${@:2}" <&0 &
    child=$!
    trap remove_cgroups EXIT
    trap 'exit 143' TERM INT
    wait "$child"
    exit
}

remove_cgroups() {
    { kill -KILL "$child"; wait "$child"; } 2>/dev/null || true
    for _ in {1..50}; do
        compgen -G "/sys/fs/cgroup/*/$group" >/dev/null || break
        find /sys/fs/cgroup/*/"$group" -depth -type d -delete 2>/dev/null || sleep 0.1
    done
}
