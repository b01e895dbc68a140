"""Other trainers' flags, and what stands for each here. The manual prints this table too."""

EQUIVALENTS = {
    "--worker_gpus": "Give the slots of each host: `horovodrun -np 8 -H HOST:8`, one rank per GPU.",
    "--worker_replicas": "List the hosts: `horovodrun -np 16 -H a:8,b:8`, or `cluster.hosts`.",
    "--worker_split_size": "Use `train.shard=weights`, which divides the model among the ranks.",
    "--controller_gpus": "None: there is no controller. Rank 0 trains and writes checkpoints.",
    "--cluster_spec": "Use `cluster.hosts=[a:8,b:8]`, or a file in `conf/cluster/`.",
    "--run_locally": "Use `hvdtrain launch`, with `cluster.device=cpu` or `cluster.device=cuda`.",
    "--mode": "Training is synchronous, with no parameter server. To score, use `hvdtrain eval`.",
    "--logdir": "Use `run.dir=DIR`.",
    "--saver_max_to_keep": "Use `checkpoint.keep_last=N`.",
    "--train-batch-size": "Use `batch.size=N`.",
    "--train-global-batch-size": "Use `batch.total=N`.",
    "--train-iter-size": "Use `batch.per_rank=N`.",
    "--world-size": "Use `horovodrun -np N`.",
    "--master_port": "None: the system picks every port, so jobs never collide.",
    "--limit_train_batches": "Use `train.max_examples=N`, which counts examples, not batches.",
    "--limit_val_batches": "Use `eval.max_examples=N`, which counts examples, not batches.",
    "--overfit_batches": "Use `train.max_examples=N`, with N the examples in one global batch.",
    "--fast_dev_run": "Use `train.max_examples=64 eval.max_examples=64 train.epochs=1`.",
    "--max_train_samples": "Use `train.max_examples=N`.",
    "--max_eval_samples": "Use `eval.max_examples=N`.",
}


def equivalent(flag: str) -> str | None:
    """Return the advice for a flag, spelt with dashes or underscores, or as --trainer.FLAG."""
    by_spelling = {name.replace("_", "-"): advice for name, advice in EQUIVALENTS.items()}
    return by_spelling.get(flag.replace("--trainer.", "--").replace("_", "-"))
