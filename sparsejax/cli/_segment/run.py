"""A run, from the options to the results. All that can be checked is checked before training starts."""

import dataclasses
from pathlib import Path

import sparsejax as sj
from sparsejax.cli._errors import Refusal, warn
from sparsejax.cli._segment.checkpoints import started_at
from sparsejax.cli._segment.classes import Merger, Rules
from sparsejax.cli._segment.delivery import deliver_all
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.exporting import save_onnx
from sparsejax.cli._segment.failures import Failures
from sparsejax.cli._segment.folders import with_files_of_folders
from sparsejax.cli._segment.inputs import Input, Inputs
from sparsejax.cli._segment.network import Segmenter
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.outputs import RunOutputs, place_outputs, refuse_overwriting
from sparsejax.cli._segment.preflight import check_results
from sparsejax.cli._segment.saving import Trained, check_replaceable, keep_earlier_model, load_model, save_model
from sparsejax.cli._segment.starting import continued_model, new_model, resumed_model
from sparsejax.cli._segment.training import Schedule, Training


def run(options: Options) -> None:
    options, shared = with_files_of_folders(options), RunOutputs.under(options.out)
    saved = _load(options.load, options) if options.load else None
    rules, merger = _rules(options, saved.design if saved else None)
    if started := started_at(shared.checkpoint) if options.resume else None:
        options = dataclasses.replace(options, steps=options.steps or started.steps)
        rules = dataclasses.replace(rules, learns_other=started.learns_other)
    inputs, failures = Inputs(options, rules), Failures()
    if inputs.simulated:
        print("No files given: training and testing on a simulated scene, not on real LiDAR.")
    placed = place_outputs(inputs.tests, options, failures)
    refuse_overwriting(options.inputs, placed)

    if saved and not options.train:
        trained, training = saved, []
        checked = check_results(inputs, placed, saved.design, merger, options, failures)
    else:
        check_replaceable(shared.model, options.inputs)
        training, validation = inputs.training(), inputs.validation()
        model = continued_model(saved, merger, training, rules) if saved else new_model(training, rules, options)
        model = resumed_model(model, started.design) if started else model
        merger = Merger.of(model.design.classes, {})
        checked = check_results(inputs, placed, model.design, merger, options, failures)
        _train(model, training, validation, options)
        trained = Trained.of(model)

    if options.onnx and trained.exportable:
        save_onnx(shared.onnx, trained.exportable, merger, options.onnx)
    deliver_all(inputs, checked, trained, merger, training, options, failures)
    missing = f", but for {len(failures.causes)} of the {len(inputs.tests)} files" if failures.causes else ""
    print(f"Results are in {options.out}{missing}", flush=True)
    failures.raise_any()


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
    if kept := keep_earlier_model(shared.model):
        print(f"The earlier {shared.model} is kept as {kept}.")
    save_model(shared.model, model)
