#!/usr/bin/env bash
# From two corpora to an exported model, through a job of two processes that is preempted once.
#
#     bash examples/engineer.sh PROSE CODE [STEPS [SETTING...]]
#
# It writes into the current folder. On a cluster, each `&` is a task on a host of its own.
set -euo pipefail
prose=$1 code=$2 steps=${3:-600} settings=("${@:4}")

quillax tokenizer train vocabulary.json --data "$prose" "$code" --vocab-size 1024
for shard in 0 1; do
    quillax prepare prose-tokens --data "$prose" --data.tokenizer vocabulary.json \
        --shard-index $shard --num-shards 2
done
quillax prepare code-tokens --data "$code" --data.tokenizer vocabulary.json

launch() {
    hosts=()
    for id in 0 1; do
        quillax train trunk --data prose-tokens code-tokens --data.weights 3 1 \
            --train.steps "$steps" --optimizer.decay 0 --train.keep-every $((steps / 2)) \
            --mesh.fsdp 2 --coordinator "127.0.0.1:${PORT:-29500}" --num-processes 2 \
            --process-id $id "${settings[@]}" &
        hosts+=($!)
    done
}

# One host is told to stop. Both save the same step, and exit with 143.
launch
until [ -s trunk/metrics.jsonl ]; do kill -0 "${hosts[0]}"; sleep 0.05; done
kill -TERM "${hosts[1]}"
for host in "${hosts[@]}"; do wait "$host" || [ $? = 143 ]; done

# The same command resumes.
launch
for host in "${hosts[@]}"; do wait "$host"; done

# One process cools a branch down from the middle, mostly on code.
quillax train cooled --from trunk --from-step $((steps / 2)) --train.steps $((steps * 5 / 8)) \
    --optimizer.decay 0.2 --data.weights 1 3 --mesh.fsdp 1
quillax export cooled model --format hf
