#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process: runs /script and reports its status on the console, whereupon the host
# ends the guest.
/bin/busybox mkdir -p /proc /sys /dev /tmp /etc /usr/bin
/bin/busybox --install -s /bin
export PATH=/opt/tripline:/opt/tripline/deps:/bin HOME=/tmp RUST_BACKTRACE=0 RUST_TEST_THREADS=1
ln -s /bin/env /usr/bin/env
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts
mount -t devpts devpts /dev/pts
mount -t tracefs tracefs /sys/kernel/tracing
mount -t securityfs securityfs /sys/kernel/security
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ip link set lo up
hostname guest
cd /tmp || exit
# Through a pipe, so that programs do not take the console for a terminal. Waiting reaps orphans.
{
  sh /script </dev/null 2>&1
  printf '\nguest exit status %d\n' $?
  sleep 1d
} | cat
