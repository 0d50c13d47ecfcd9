#!/usr/bin/env bash
# Training rate beside PyTorch, then MFU at 1.5B parameters. Profiles go to the folder given.
set -euo pipefail
profiles=${1:?Name a folder for the profiles.}

python "$(dirname "$0")/../throughput.py" --shape gpt2-124m --batch-size 64 --rounds 1 --seconds 5
quillax bench --only train --preset gpt2-124m --train.batch-size 64 --train.profile "$profiles/124m"
for precision in bfloat16 float8; do
    quillax bench --only train --preset gpt2-1.5b --model.context 2048 --train.batch-size 32 \
        --train.precision $precision --train.profile "$profiles/1.5b-$precision"
done
