#!/usr/bin/env bash
# Excite as users install it: from a wheel, and from git. Each must work far from the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel -q --no-deps "$checkout"
for source in excite-*.whl "git+file://$checkout"; do
    env/bin/pip install -q "$source"
    env/bin/excite compare --model resnet8 --attention se --seeds 1 --epochs 1 --out study
    test -s study/report.html
    env/bin/pip uninstall -q -y excite
    rm -r study
done
