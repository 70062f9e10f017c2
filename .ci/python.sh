# The steps that check the Python and the manual.

step_test() {
  install_wheel
  make test
}

# The other end of the range of torch that plait declares. It comes before the environment's own.
# pip finds the files, as it is configured to, and uv unpacks their gigabytes much more quickly.
ahead_torch() {
  local files=build/newest-torch-files
  pip download --quiet --no-cache-dir --dest "$files" torch==2.14.1
  rm "$files"/{sympy,mpmath,networkx}-* # the environment's have their bytecode
  uv pip install --quiet --no-deps --cache-dir "$files/cache" --python build/venv/bin/python \
    --target build/newest-torch "$files"/*.whl
  rm -r "$files"
}

step_torch() {
  install_wheel
  finish torch
  local -x PYTHONPATH=$PWD/build/newest-torch
  # Or each of pytest's workers would compile these at the same moment.
  python -c 'import torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp'
  # The rest of these tests do not depend on how torch reaches the backend, nor on its internals.
  local chosen="not (gpu_kernels or split_model or torchrun or test_frameworks or exiting_without or workloads)"
  chosen+=" and (not test_autosharding_operators or 2x2 or checkpoints) and not exit_raises"
  chosen+=" and (not test_redistribute.py or test_what_torchs_operators_make)"
  python -m pytest -q --numprocesses=auto --dist=worksteal tests/torch -k "$chosen" \
    --ignore-glob='*/test_adasum_*' --ignore=tests/torch/test_autosharding_{models,plans}.py
}

step_docs() {
  make docs
}

step_lint() {
  ruff check .
  ruff format --check .
  mypy
  PYTHONPATH=src lint-imports
  find native tests/native benchmarks -name '*.[ch]pp' -exec clang-format --dry-run --Werror {} +
}
