"""A run, from the options to the results. All that can be checked is checked before training starts."""

from collections.abc import Mapping
from pathlib import Path

import sparsejax as sj
from sparsejax.cli._segment import prediction, version_1
from sparsejax.cli._segment.classes import Merger, Rules
from sparsejax.cli._segment.errors import Refusal, warn
from sparsejax.cli._segment.exporting import check_exporter, save_onnx
from sparsejax.cli._segment.files.las_writing import ClassifiedCopy
from sparsejax.cli._segment.inputs import Input, Inputs
from sparsejax.cli._segment.network import Design, Segmenter
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.outputs import Outputs, check_writable, place_outputs, refuse_overwriting
from sparsejax.cli._segment.results import AnyClassifier, deliver, save_json, warn_of_unknown_classes
from sparsejax.cli._segment.saving import MODEL_FILE, check_replaceable, load_model, save_model
from sparsejax.cli._segment.scores import Scores
from sparsejax.cli._segment.starting import continued_model, new_model
from sparsejax.cli._segment.training import Schedule, Training
from sparsejax.cli._segment.voxels import Cloud

AnyModel = Segmenter | version_1.Segmenter

_STEPS, _DEMO_STEPS = 800, 100
_LEARNING_RATE, _FINE_TUNING_RATE = 4e-3, 1e-3
_WINDOW_METRES, _WINDOW_VOXELS = 32.0, 64.0
_MODEL_BYTES, _PICTURE_BYTES = 50_000_000, 500_000  # with a checkpoint and its draft; both are generous
_LARGEST_KITTI_CODE = 2**16 - 1


def run(options: Options) -> None:
    saved = _load(options.load, options) if options.load else None
    rules, merger = _rules(options, saved.design if saved else None)
    inputs = Inputs(options, rules)
    if inputs.simulated:
        print("No files given: training and testing on a simulated scene, not on real LiDAR.")
    placed = place_outputs(inputs.tests, options)
    refuse_overwriting(options.inputs, placed)

    if saved and not options.train:
        model, training = saved, []
        largest = _check(model, merger, inputs, placed, options)
    else:
        check_replaceable(options.out / "model", options.inputs)
        training, validation = inputs.training(), inputs.validation()
        model = continued_model(saved, merger, training, rules) if saved else new_model(training, rules, options)
        merger = Merger.of(model.design.classes, {})
        largest = _check(model, merger, inputs, placed, options)
        _train(model, training, validation, options)

    if options.onnx and isinstance(model, Segmenter):
        save_onnx(options.out / "model.onnx", model, merger, options.onnx)
    classifier = _classifier(model, largest)
    examples = training or map(inputs.test, inputs.tests)
    seen = ((scan, roles.seen) for scan, roles in examples if roles.seen.any())
    int8 = classifier.quantized(seen, options.seed) if options.int8 else None
    total = sum((deliver(inputs.test(path), placed[path], merger, classifier, int8) for path in placed), Scores())
    if len(placed) > 1 and total.classes:
        print(*total.lines("all files"), sep="\n")
    if placed:
        save_json(options.out / "scores.json", {"files": list(map(str, placed)), **total.as_json()})
    print(f"Results are in {options.out}")


def _load(folder: Path, options: Options) -> AnyModel:
    model = load_model(folder)
    if options.voxel_size not in (None, size := model.design.voxel_size):
        raise Refusal("--voxel-size", f"the model of --load was trained with {size:g}, and works with no other")
    if options.onnx and not options.train and isinstance(model, version_1.Segmenter):
        raise Refusal("--onnx", f"{folder} has format version 1, which cannot be exported; fine-tune it with --train")
    if not options.train and (options.steps or options.window):
        warn("--load", "--steps and --window do nothing without --train")
    if not options.train and len(model.design.classes) < 2:
        warn(folder, f"it knows only class {model.design.classes[0]}, and gives that to every point")
    return model


def _rules(options: Options, saved: Design | None) -> tuple[Rules, Merger]:
    """A saved model's own `--map` still holds, and the new one applies after it. The merger is for its classes."""
    earlier = dict(saved.merged if saved else ())
    # To give the same `--map` again must change nothing, even if it swaps two codes.
    new = {code: target for code, target in options.map.items() if earlier.get(code) != target}
    merged = {code: new.get(target, target) for code, target in earlier.items()} | options.map
    merger = Merger.of(saved.classes if saved else (), new)
    if saved and len(merger.classes) < min(2, len(saved.classes)):
        raise Refusal("--map", f"it leaves the model only class {merger.classes[0]}, and at least two are needed")
    return Rules(merged, options.ignore, options.keep, options.only_unclassified, frozenset(merger.classes)), merger


def _check(model: AnyModel, merger: Merger, inputs: Inputs, placed: Mapping[Path, Outputs], options: Options) -> int:
    """Raises what would stop the results from being written. Returns the most points that a test file has."""
    size, largest, code = _MODEL_BYTES if options.trains or options.onnx else 0, 1, max(merger.classes)
    for path, outputs in placed.items():
        scan, roles = test = inputs.test(path, thorough=True)
        if roles.seen.any():
            Cloud(scan, roles.seen, model.design.voxel_size)
        if outputs.copy:
            copy = ClassifiedCopy(path, code)
            copy.check_codec()
            size += copy.size
        if outputs.labels and code > _LARGEST_KITTI_CODE:
            raise Refusal(path, f"a .label cannot hold the model's class code {code}; give it another with --map")
        warn_of_unknown_classes(test, merger)
        size += _PICTURE_BYTES + 4 * len(scan) * (1 + bool(outputs.confidence) + bool(outputs.labels))
        largest = max(largest, len(scan))
        del scan, roles, test  # or two files would be in memory
    paths = [options.out / "scores.json", *(path for outputs in placed.values() for path in outputs.paths)]
    if options.onnx:
        check_exporter()
        paths.append(options.out / "model.onnx")
    if options.trains:
        paths += [
            _checkpoint(options),
            *([file] if (file := options.out / "model" / MODEL_FILE).parent.exists() else []),
        ]
    check_writable(paths, options.out, size)
    return largest


def _train(model: Segmenter, training: list[Input], validation: list[Input], options: Options) -> None:
    voxel_size = model.design.voxel_size
    schedule = Schedule(
        steps=options.steps or (_STEPS if options.train else _DEMO_STEPS),
        learning_rate=_FINE_TUNING_RATE if options.load else _LEARNING_RATE,
        window=options.window / voxel_size if options.window else max(_WINDOW_METRES / voxel_size, _WINDOW_VOXELS),
        seed=options.seed,
        checkpoint_every=options.checkpoint_every,
        loaded=options.load,
    )
    prepared = Training(model, training, validation, schedule, _checkpoint(options), options.resume)
    print(f"Classes {list(model.design.classes)}, on the {sj.available_backends()[0]} backend.", flush=True)
    prepared.run()
    save_model(options.out / "model", model)


def _checkpoint(options: Options) -> Path:
    return options.out / "training.checkpoint"


def _classifier(model: AnyModel, largest: int) -> AnyClassifier:
    if isinstance(model, version_1.Segmenter):
        return version_1.Classifier(model)
    return prediction.Classifier(model, prediction.capacity_for(largest))
