# The cluster's login node: an sshd beside Slurm, named `login` in the ssh part's configuration.
login_needs="ssh slurm"

login_install() { apt_install openssh-server; }

login_up() {
    inside mkdir -p /run/sshd
    daemon login /usr/sbin/sshd -D -e -f /dev/null -h "$SSH/host-a" -o ListenAddress=$NODE_IP:22 \
        -o PasswordAuthentication=no -o StrictModes=no -o PidFile=none \
        -o "AuthorizedKeysFile=$SSH/key.pub" -o "SetEnv=SLURM_CONF=$SLURM/slurm.conf HOME=$SLURM"
    echo "$NODE_IP $(<"$SSH/host-a.pub")" >>"$SSH/known_hosts"
    sed -i "1i Host login\n    HostName $NODE_IP\n    User root" "$SSH/config"
    wait_for login login_ready
}

login_ready() { inside ssh -n -F "$SSH/config" -o BatchMode=yes login sinfo; }

login_env() { exports TESTBED_LOGIN=login; }
