# A virtual machine with what the testbed's own kernel cannot give: systemd and logind, cgroup v2,
# and homes on NFS with root_squash, which it serves to itself. Its users may use its Docker, which
# runs as root: ada is for you, and bob for the tests, which end his processes.
# Its disk is as new at each start, and `ssh root@guest reboot` stops it.
guest_needs=image
GUEST=$RUN/guest
GUEST_IP=10.77.7.10
GUEST_GATEWAY=10.77.7.1
GUEST_PACKAGES=$IMAGE_PACKAGES,linux-image-cloud-amd64,systemd-sysv,udev,libpam-systemd
GUEST_PACKAGES+=,dbus-user-session,openssh-server,nfs-kernel-server,docker.io,python3-venv

guest_install() {
    local root=$CACHE/guest/root
    [[ $(dpkg --print-architecture) == amd64 ]] || die "the guest needs an x86-64 machine"
    apt_install qemu-system-x86 openssh-client e2fsprogs
    image_bootstrap guest "$GUEST_PACKAGES"
    rm -rf "$root" "$CACHE/guest/disk" # a guest that is running keeps the old one
    mkdir -p "$root"
    tar -xf "$CACHE/rootfs/guest.tar" -C "$root" --numeric-owner
    guest_configure "$root"
    guest_add_python "$root"
    cp "$root"/boot/vmlinuz-* "$CACHE/guest/kernel"
    cp "$root"/boot/initrd.img-* "$CACHE/guest/initrd"
    quietly mke2fs -t ext4 -d "$root" "$CACHE/guest/disk" 8G
    rm -rf "$root"
}

guest_configure() {
    local root=$1 name
    for name in "$CACHE"/guest/{key,host}; do
        [[ -f $name ]] || ssh-keygen -q -t ed25519 -N '' -C testbed -f "$name"
    done
    install -m 600 "$CACHE/guest/host" "$root/etc/ssh/ssh_host_ed25519_key"
    install -m 644 "$CACHE/guest/key.pub" "$root/etc/ssh/users.pub"
    echo "AuthorizedKeysFile /etc/ssh/users.pub" >"$root/etc/ssh/sshd_config.d/testbed.conf"
    echo guest >"$root/etc/hostname"
    echo "127.0.0.1 localhost guest" >"$root/etc/hosts"
    printf '[Match]\nType=ether\nDriver=virtio_net\n[Network]\nAddress=%s/24\nGateway=%s\n' \
        $GUEST_IP $GUEST_GATEWAY >"$root/etc/systemd/network/testbed.network"
    echo "/srv/homes 127.0.0.1(rw,async,root_squash,no_subtree_check)" >"$root/etc/exports"
    echo "127.0.0.1:/srv/homes /home nfs4 x-systemd.requires=nfs-server.service" >"$root/etc/fstab"
    # The shortest grace period, during which a server that has just started opens no file.
    printf '[nfsd]\ngrace-time=10\n' >"$root/etc/nfs.conf.d/testbed.conf"
    mkdir -p "$root/etc/docker"
    echo "{\"insecure-registries\": [\"$REGISTRY\"]}" >"$root/etc/docker/daemon.json"
    quietly chroot "$root" sh -ec '
        useradd -u 2001 -M -G docker -s /bin/bash -p "*" ada
        useradd -u 2002 -M -G docker -s /bin/bash -p "*" bob
        install -d /srv/homes
        install -d -o ada -g ada -m 700 /srv/homes/ada
        install -d -o bob -g bob -m 700 /srv/homes/bob
        systemctl enable systemd-networkd
        systemctl mask systemd-networkd-wait-online apt-daily.timer apt-daily-upgrade.timer'
}

# An environment with farside's dependencies and the tests'. They put today's farside there.
guest_add_python() {
    local root=$1
    quietly chroot "$root" python3 -m venv --without-pip /opt/venv
    quietly python3 -m pip install --prefix "$root/opt/venv" --ignore-installed --no-compile \
        --constraint "$HERE/../constraints.txt" "$HERE/.." \
        hypothesis numpy psutil pytest pytest-timeout
    sed -i '1s|.*|#!/opt/venv/bin/python|' "$root/opt/venv/bin/farside"
    quietly chroot "$root" python3 -m compileall -q /opt/venv/lib
}

guest_up() {
    mkdir -p "$GUEST"
    echo "$GUEST_IP $(<"$CACHE/guest/host.pub")" >"$GUEST/known_hosts"
    cat >"$GUEST/config" <<CONFIG
Host guest
    HostName $GUEST_IP
    User ada
    IdentityFile $CACHE/guest/key
    IdentitiesOnly yes
    UserKnownHostsFile $GUEST/known_hosts
CONFIG
    inside bash -e <<SETUP
[ -e /proc/sys/net/ipv4/conf/guest0 ] || ip tuntap add guest0 mode tap
ip address replace $GUEST_GATEWAY/24 dev guest0
ip link set guest0 up
SETUP
    # A virtual machine may have a /dev/kvm that opens, and yet cannot run an ordinary kernel.
    local accel=(-accel tcg)
    if grep -qwE 'vmx|svm' /proc/cpuinfo; then accel=(-accel kvm -accel tcg); fi
    # QEMU's default processor lacks instructions that NumPy needs.
    daemon guest env TMPDIR="$GUEST" qemu-system-x86_64 "${accel[@]}" -cpu Nehalem -smp 2 -m 3G \
        -nodefaults -display none -serial stdio -no-reboot -device virtio-rng-pci \
        -kernel "$CACHE/guest/kernel" -initrd "$CACHE/guest/initrd" \
        -append "root=/dev/vda rw console=ttyS0 quiet apparmor=0 mitigations=off panic=-1" \
        -drive "file=$CACHE/guest/disk,format=raw,if=virtio,snapshot=on" \
        -nic tap,ifname=guest0,script=no,downscript=no,model=virtio-net-pci
    TESTBED_TIMEOUT=${TESTBED_TIMEOUT:-600} wait_for guest guest_ready
}

guest_ready() {
    inside ssh -n -F "$GUEST/config" -o BatchMode=yes -o ConnectTimeout=20 root@guest \
        systemctl is-active --quiet home.mount
}

guest_env() { exports TESTBED_GUEST_SSH_CONFIG="$GUEST/config"; }
