#!/usr/bin/env python
"""Train or evaluate a model from a LazyConfig file, like Detectron2's lazyconfig_train_net.py."""

import argparse

from d2q.cli.logging_setup import configure_garbage_collector, handle_cli_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True, metavar="FILE")
    parser.add_argument("--resume", action="store_true", help="resume from the last checkpoint")
    parser.add_argument("--eval-only", action="store_true", help="evaluate train.init_checkpoint")
    parser.add_argument("--num-gpus", type=int, default=1, metavar="N", help="processes per machine")
    parser.add_argument("--num-machines", type=int, default=1, metavar="N")
    parser.add_argument("--machine-rank", type=int, default=0, metavar="N")
    parser.add_argument("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_intermixed_args()
    configure_garbage_collector()
    with handle_cli_errors():
        from d2q.engine.launch import TrainingJob

        job = TrainingJob(args.config_file, args.overrides, args.resume, args.eval_only)
        job.launch_workers(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


if __name__ == "__main__":
    main()
