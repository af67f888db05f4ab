#!/bin/bash
# Runs as a unit in a Debian 11 guest, and takes the package from installation to purge.
set -eu
finish() {
  (($1 == 0)) || journalctl -u tripline --no-pager -n 40
  (($1 == 0)) || cut -c-1500 /var/log/tripline/shop.* || true
  echo "guest exit status $1"
}
trap 'finish $?' EXIT
trap 'echo "failed at line $LINENO: $BASH_COMMAND"' ERR

show() { systemctl show tripline --value --property "$1"; }
until_true() {
  for _ in {1..300}; do
    if eval "$1"; then return; fi
    sleep 0.2
  done
  echo "never true: $1" && false
}
get() {
  exec 3<>/dev/tcp/127.0.0.1/9474
  printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&3
  cat <&3
}
has_metric() { get /metrics | grep "^$1\$" >/dev/null; }
logged() { journalctl -u tripline -o cat "${@:2}" | grep "$1" >/dev/null; }
config=/etc/tripline/tripline.toml

echo "== install, on $(ldd --version | sed -n 1p), at $SECONDS s"
[[ $(</proc/sys/kernel/perf_event_paranoid) == 3 ]]
dpkg --install /tripline.deb | cat
systemctl is-enabled tripline
systemctl is-active tripline
[[ $(show StatusText) == "4 of 4 captures running"* ]]
test -s /usr/share/bash-completion/completions/tripline
exposure=$(systemd-analyze security tripline | grep -o 'tripline.service: [0-9.]*')
echo "exposure of $exposure"
((${exposure//[!0-9]/} <= 35))

echo "== events, at $SECONDS s"
/bin/echo secret-argument
sh -c 'kill -SEGV $$' || true
until_true "grep -qs '\"filename\":\"/bin/echo\"' /var/log/tripline/exec.*.jsonl"
until_true "grep -qs '\"sig\":11' /var/log/tripline/deaths.*.jsonl"
[[ -z $(grep -rl secret-argument /var/log/tripline || true) ]]
[[ -z $(find /var/log/tripline -perm /o=rwx) ]]

echo "== reload, at $SECONDS s"
pid=$(show MainPID)
cp $config /tmp/good
echo 'evnt = 1' >>$config
systemctl reload tripline
until_true "logged 'tripline.toml:.*unknown key' --priority err"
cat /tmp/good - >$config <<'END'
[capture.app]
unit = "app"
event = "syscalls:sys_enter_chdir"
counter = "syscalls:sys_enter_chdir"
[capture.watch]
unit = "app"
event = "mem:line_number:w"
call-graph = "fp"
json = true
END
systemctl reload tripline
until_true "logged 'reloaded: 5 of 6' --priority info..info"
[[ $(show MainPID) == "$pid" ]]

echo "== follow a unit, at $SECONDS s"
printf '[Service]\nUser=nobody\nExecStart=/bin/bash -c "cd /tmp; while sleep 1; do :; done"\n' >/run/systemd/system/app.service
before=0
for life in 1 2; do
  systemctl restart app
  until_true "grep -qs '\"pid\":$(systemctl show app --value -p MainPID),.*\"module\":\"[/usr]*/bin/bash\"' /var/log/tripline/watch.*"
  # systemd changes directory once for it, too.
  has_metric "tripline_events_total{capture=\"app\",.*} $((2 * life))"
  # The counter has found the new cgroup before the shell's first command.
  counted=$(get /metrics | sed -n 's/^tripline_perf_total.* //p')
  ((counted > before))
  before=$counted
done
systemctl stop app

echo "== check, at $SECONDS s"
printf '[capture.a]\nevent = "oom:mark_victim"\njson.directory = "/srv/out"\n' >$config
refusal=$(! tripline serve --check 2>&1)
[[ $refusal == *"cannot write to /srv/out"* ]]

echo "== a stripped program, at $SECONDS s"
# In /tmp, which the unit must not hide. It waits for a line before its work.
cp /opt/shop/* /tmp
mkfifo /run/shop
printf '[Service]\nUser=nobody\nStandardInput=file:/run/shop\nExecStart=/tmp/shop\n' >/run/systemd/system/shop.service
exec 4<>/run/shop
systemctl start shop
until_true "journalctl -u shop -o cat | grep 'workload: ready' >/dev/null"
cat >$config <<END
[capture.shop]
pid = $(systemctl show shop --value -p MainPID)
no-inherit = true
event = ["uprobe:/tmp/shop:session_free", "mem:server.current->credit:w", "kretprobe:ksys_write"]
call-graph = "dwarf"
json = true
END
systemctl reload tripline
until_true "logged 'reloaded: . of 1 '"
logged 'reloaded: 1 of 1 '
grep '^p:tripline/' /sys/kernel/tracing/uprobe_events
grep '^r[0-9]*:tripline/' /sys/kernel/tracing/kprobe_events
echo >&4
until_true "grep -qs '\"type\":\"summary\"' /var/log/tripline/shop.*"
grep -q '"new":70[,}].*"symbol":"handle"[^}]*shop.c.*"symbol":"main"' /var/log/tripline/shop.*
grep -q '"type":"event".*uprobe.*"symbol":"session_free"[^}]*shop.c.*"symbol":"main"' /var/log/tripline/shop.*

echo "== kill, at $SECONDS s"
mkdir /run/systemd/system/tripline.service.d
printf '[Service]\nWatchdogSec=5s\nRestartSec=0\nTimeoutAbortSec=1s\n' >/run/systemd/system/tripline.service.d/test.conf
systemctl daemon-reload
printf '[capture.exec]\nevent = "sched:sched_process_exec"\njson = true\n' >$config
kill -KILL "$pid"
until_true "[[ \$(show NRestarts) -ge 1 && \$(show ActiveState) == active ]]"

echo "== hang, at $SECONDS s"
until_true "[[ \$(show StatusText) == *events/s* ]]"
pid=$(show MainPID)
kill -STOP "$pid"
until_true "logged 'Watchdog timeout'"
until_true "[[ \$(show MainPID) != $pid && \$(show ActiveState) == active ]]"

echo "== stop, at $SECONDS s"
systemctl stop tripline
[[ $(show Result) == success ]]
files=(/var/log/tripline/exec.*.jsonl)
[[ $(tail -n 1 "${files[-1]}") == '{"type":"summary"'* ]]

echo "== purge, at $SECONDS s"
dpkg --purge tripline
[[ -z $(find /etc /usr /lib /var/log -name '*tripline*') ]]
