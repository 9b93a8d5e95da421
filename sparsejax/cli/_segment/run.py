"""A run, from the options to the results. All that can be checked is checked before training starts."""

from pathlib import Path

import sparsejax as sj
from sparsejax.cli._errors import Refusal, warn
from sparsejax.cli._segment.classes import Merger, Rules
from sparsejax.cli._segment.exporting import save_onnx
from sparsejax.cli._segment.inputs import Input, Inputs
from sparsejax.cli._segment.network import Design, Segmenter
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.outputs import RunOutputs, place_outputs, refuse_overwriting
from sparsejax.cli._segment.preflight import check_results
from sparsejax.cli._segment.results import deliver, save_json
from sparsejax.cli._segment.saving import Trained, check_replaceable, load_model, save_model
from sparsejax.cli._segment.scores import Scores
from sparsejax.cli._segment.starting import continued_model, new_model
from sparsejax.cli._segment.training import Schedule, Training


def run(options: Options) -> None:
    saved = _load(options.load, options) if options.load else None
    rules, merger = _rules(options, saved.design if saved else None)
    inputs = Inputs(options, rules)
    if inputs.simulated:
        print("No files given: training and testing on a simulated scene, not on real LiDAR.")
    placed, shared = place_outputs(inputs.tests, options), RunOutputs.under(options.out)
    refuse_overwriting(options.inputs, placed)

    if saved and not options.train:
        trained, training = saved, []
        check_results(inputs, placed, saved.design.voxel_size, merger, options)
    else:
        check_replaceable(shared.model, options.inputs)
        training, validation = inputs.training(), inputs.validation()
        model = continued_model(saved, merger, training, rules) if saved else new_model(training, rules, options)
        merger = Merger.of(model.design.classes, {})
        check_results(inputs, placed, model.design.voxel_size, merger, options)
        _train(model, training, validation, options)
        trained = Trained.of(model)

    if options.onnx and trained.exportable:
        save_onnx(shared.onnx, trained.exportable, merger, options.onnx)
    classifier = trained.classifier(inputs.most_test_points)
    examples = training or map(inputs.test, inputs.tests)
    seen = ((scan, roles.seen) for scan, roles in examples if roles.seen.any())
    int8 = classifier.quantized(seen, options.seed) if options.int8 else None
    total = sum((deliver(inputs.test(path), placed[path], merger, classifier, int8) for path in placed), Scores())
    if len(placed) > 1 and total.classes:
        print(*total.lines("all files"), sep="\n")
    if placed:
        save_json(shared.scores, {"files": list(map(str, placed)), **total.as_json()})
    print(f"Results are in {options.out}")


def _load(folder: Path, options: Options) -> Trained:
    model = load_model(folder)
    if options.voxel_size not in (None, size := model.design.voxel_size):
        raise Refusal("--voxel-size", f"the model of --load was trained with {size:g}, and works with no other")
    if options.onnx and not options.train and not model.exportable:
        raise Refusal("--onnx", f"{folder} has an earlier format, which cannot be exported; fine-tune it with --train")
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


def _train(model: Segmenter, training: list[Input], validation: list[Input], options: Options) -> None:
    schedule, shared = Schedule.of(options, model.design.voxel_size), RunOutputs.under(options.out)
    prepared = Training(model, training, validation, schedule, shared.checkpoint, options.resume)
    print(f"Classes {list(model.design.classes)}, on the {sj.available_backends()[0]} backend.", flush=True)
    prepared.run()
    save_model(shared.model, model)
