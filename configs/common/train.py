train = dict(
    output_dir="./output",
    init_checkpoint="",  # a .pth or a model.safetensors, to evaluate or fine-tune
    device=None,  # defaults to CUDA if available
    seed=0,  # negative for a random seed
    max_iter=None,
    minutes=None,  # time budget, used if max_iter is None
    epochs=None,  # used if max_iter and minutes are None
    default_length=dict(epochs=50, least_iterations=3000, most_iterations=10**9),  # if all three are None
    amp=dict(enabled=True),
    clip_norm=0.1,
    average_decay=0.0,  # EMA decay of the weights; 0 disables the EMA
    wide_zoom=1.0,  # maximum scale jitter from epoch 4 to 75% of the run, if scale jitter is enabled
    plain_finish=0.0,  # final fraction of the run without geometric augmentation; at most one epoch
    micro_batch_size=None,  # images per forward pass; by default, reduced automatically when out of memory
    compile=None,  # torch.compile; by default, enabled for long GPU runs
    cuda_graphs=False,
    checkpointer=dict(period=2000, max_to_keep=3),
    eval_period=0,  # 0: only at the end or, with keep_best, within 10% of the training time
    keep_best=False,  # save the best model on validation data; None: if there is enough data for a holdout
    log_period=20,
    progress_bar=False,
    hooks=[],  # Detectron2 hooks, which run on every rank
    writers=[],  # Detectron2 `EventWriter`s, which run on rank 0
)
