# Commands that run beside the steps, and end with the run.

declare -A background=()
trap 'for job in "${background[@]}"; do kill -- "-$job" 2>/dev/null || true; done' EXIT

# start NAME COMMAND...: runs it in the background, in a process group that the trap can end.
start() {
  set -m
  "${@:2}" &>"build/$1.log" </dev/null &
  background[$1]=$!
  set +m
}

# Waits for what `start` began under that name, shows its output, and fails if it failed.
finish() {
  local status=0
  wait "${background[$1]}" || status=$?
  unset "background[$1]"
  cat "build/$1.log"
  return "$status"
}

on_idle_cores() {
  chrt --idle --pid 0 "$BASHPID"
  "$@"
}
