#!/usr/bin/env bash
# Installs the wheel, and then the last commit by its git URL, into a new environment with no extras.
# Each must run the demo and the README's example, away from the checkout. The second has no C compiler.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$checkout/.venv/bin/python" -m build --outdir dist "$checkout" >/dev/null
"$checkout/.venv/bin/python" -m venv env
env/bin/pip install --quiet torch==2.13.0
awk '/^```python/ && !seen {on = seen = 1; next} /^```/ {on = 0} on' "$checkout/README.md" > example.py
test -s example.py

for source in dist/*.whl "git+file://$checkout"; do
  if [[ $source == *.whl ]]; then
    env/bin/pip install --quiet "$source"
    env/bin/python -c "import wandb_watch.reduce._kernels"
  else
    CC=false env/bin/pip install --quiet --no-cache-dir "$source"
    env/bin/python -c "from wandb_watch.reduce import kernels; assert kernels.native is None"
  fi
  env/bin/wandb-watch demo --steps 150 > demo.txt
  grep -q attention_logit_growth demo.txt
  env/bin/python example.py 2> errors.txt
  if grep "could not" errors.txt; then exit 1; fi
  if env/bin/python -c "import wandb_watch.integrations.lightning" 2> errors.txt; then exit 1; fi
  grep -q '\[lightning\]' errors.txt
  env/bin/pip uninstall --quiet --yes wandb-watch
  echo "$source: the demo and the README's example run"
done
