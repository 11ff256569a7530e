#!/bin/sh
# Trains every file of d2q/weights: train_weights.sh IMAGE_ROOT WORK_DIRECTORY OUTPUT_DIRECTORY [OVERRIDE...]
# Run it from the root of a checkout. After an interruption, the same command continues.
set -eu
image_root=$1 work_directory=$2 output_directory=$3
shift 3
project=projects/Pretraining python=${PYTHON:-python} labeling_options=
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

train_stage() { # NAME CONFIG [OVERRIDE...]
	name=$1 config=$2
	shift 2
	test -f "$work_directory/$name/model.safetensors" ||
		$python train_net.py --resume --config-file "$project/configs/$config.py" \
			"train.output_dir=$work_directory/$name" "$@"
}

self_train_stage() { # NAME CONFIG TEACHER_STAGE INITIAL_STAGE [OVERRIDE...]
	labels=$work_directory/$3/labels.json
	test -f "$labels" ||
		$python $project/label_images.py $labeling_options "$work_directory/$3/model.safetensors" "$image_root" "$labels"
	name=$1 config=$2 initial_model=$work_directory/$4/model.safetensors
	shift 4
	train_stage "$name" "$config" "train.init_checkpoint=$initial_model" optimizer.lr=3e-3 \
		"train.real_images.root=$image_root" "train.real_images.labels=$labels" "$@"
}

train_stage tiny-synthetic tiny_start "$@"
self_train_stage tiny tiny_start tiny-synthetic tiny-synthetic train.max_iter=1800 train.average_decay=0.995 "$@"

mkdir -p "$work_directory/grown"
$python $project/grow_network.py "$work_directory/tiny/model.safetensors" $project/configs/aerial.py \
	"$work_directory/grown/model.safetensors"
self_train_stage aerial-1 aerial tiny grown train.max_iter=5000 train.average_decay=0.995 \
	dataloader.train.dataset.size=192 model.training_queries=64 "$@"
self_train_stage aerial-2 aerial aerial-1 aerial-1 "$@"
labeling_options=--correct-drift
self_train_stage aerial-3 aerial aerial-2 aerial-2 train.max_iter=6500 "$@"
$python $project/pack_aerial.py "$work_directory/aerial-3/model.safetensors" "$work_directory/aerial.safetensors"

train_stage d2former d2former_shipped "$@"

$python tools/pack_weights.py "$work_directory/aerial.safetensors" "$output_directory/aerial.safetensors"
for name in tiny d2former; do
	$python tools/pack_weights.py "$work_directory/$name/model.safetensors" "$output_directory/$name.safetensors"
done
