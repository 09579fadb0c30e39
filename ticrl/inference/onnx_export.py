"""Export a classifier, a probe or a cascade to ONNX, with a second graph that resizes pages."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ticrl.errors import InputError, require_extra
from ticrl.inference.cascade import Cascade, GatedStudent
from ticrl.inference.orientation import OrientationModel
from ticrl.inference.safeguards import Safeguards
from ticrl.models.inputs import convert_to_gray, resize_in_graph
from ticrl.models.tokenizer import TOKEN_COLUMN_COUNT, write_tokenizer
from ticrl.training.classifier import CalibratedModel, Classifier

_OUTPUT_NAME = "probabilities"
# The names of each input's leading axes whose length may vary.
_DYNAMIC_AXES = {
    "pages": ["batch"],
    "tokens": ["batch"],
    "logits": ["batch"],
    "indices": ["gated"],
    "image": ["height", "width", "channels"],
}


class _Resize(nn.Module):
    """Maps an image [height, width, 1 or 3] to a batch of one page, as `read_pages` does."""

    def __init__(self, stored_image_size: int, image_size: int, *, color: bool) -> None:
        super().__init__()
        self._stored_image_size, self._image_size = stored_image_size, image_size
        self._color = color

    def forward(self, *inputs: Tensor) -> Tensor:
        (image,) = inputs
        height, width, channel_count = image.shape
        channels = torch.minimum(torch.arange(3), torch.arange(channel_count).max())
        rgb = image.index_select(2, channels)[None]
        planes = rgb.float().movedim(3, 1) if self._color else convert_to_gray(rgb)
        resized = self._compute_weights(height) @ planes @ self._compute_weights(width).T
        pages = resized.round().movedim(1, 3) if self._color else resized.round()
        return resize_in_graph(pages, self._image_size).to(torch.uint8)

    def _compute_weights(self, length: int) -> Tensor:
        """Return the fraction of each output pixel that each of `length` input pixels covers."""
        size = self._stored_image_size
        # In these units, an input pixel has the extent `size`, and an output pixel `length`.
        inputs, outputs = torch.arange(length) * size, torch.arange(size)[:, None] * length
        overlaps = torch.minimum(inputs + size, outputs + length) - torch.maximum(inputs, outputs)
        weights = overlaps.float().relu()
        return weights / weights.sum(1, keepdim=True)


class _CorrectOrientation(nn.Module):
    """`OrientationModel.correct_images`, with operations that can be exported."""

    def __init__(self, orientation: OrientationModel) -> None:
        super().__init__()
        self.network, self._orientation = orientation.network, orientation

    def forward(self, pages: Tensor) -> Tensor:
        rotations = self._orientation.select_rotations(self.network(pages))
        rotations = rotations.reshape(-1, *[1] * (pages.ndim - 1))
        corrected = pages
        for rotation in (1, 2, 3):
            corrected = torch.where(rotations == rotation, pages.rot90(rotation, (1, 2)), corrected)
        return corrected


class _Softmax(nn.Module):
    def __init__(self, preprocess: nn.Module, model: nn.Module, logit_factor: float = 1.0) -> None:
        super().__init__()
        self.preprocess, self.model, self._logit_factor = preprocess, model, logit_factor

    def forward(self, *inputs: Tensor) -> Tensor:
        logits = self.model(self.preprocess(inputs[0]), *inputs[1:])
        return torch.softmax(logits * self._logit_factor, 1)


class _StudentStage(nn.Module):
    """Returns the probabilities, whether any page is gated, and the inputs of `_TeacherStage`."""

    def __init__(self, preprocess: nn.Module, student: GatedStudent) -> None:
        super().__init__()
        self.preprocess, self.student = preprocess, student

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        pages = self.preprocess(*inputs)
        outputs = self.student(pages)
        logits, is_gated = outputs[:, :-1], outputs[:, -1] > 0
        return logits.softmax(1), is_gated.any(), pages, logits, is_gated.nonzero()[:, 0]


class _TeacherStage(nn.Module):
    """Returns the probabilities of all pages, with those of the mixture at the gated indices."""

    def __init__(self, cascade: Cascade) -> None:
        super().__init__()
        self.teacher, self._cascade = cascade.teacher, cascade

    def forward(self, *inputs: Tensor) -> Tensor:
        pages, logits, indices = inputs
        teacher_logits = self.teacher(pages.index_select(0, indices))
        mixture_logits = self._cascade.mix_logits(logits.index_select(0, indices), teacher_logits)
        return logits.index_put((indices,), mixture_logits).softmax(1)


def export_onnx(model: Classifier | Cascade, directory: Path) -> None:
    """Write `model.onnx` and `resize.onnx` to `directory`, and the tokenizer of a text input.

    `resize.onnx` maps an `image` of any size to `pages`. `model.onnx` maps `pages` and optionally
    `tokens` to `probabilities`. They are separate so that images of different sizes can be batched.
    """
    with require_extra("onnx"):
        import onnxscript  # noqa: F401

    # The graph cannot repeat the OCR of a rotated page, so a model with `tokens` rotates none.
    orientation = None if model.ocr_language else Safeguards.from_spec(model.safeguards).orientation
    preprocess = _CorrectOrientation(orientation) if orientation else nn.Identity()
    image_size = model.stored_image_size if orientation else model.image_size
    inputs = create_dummy_inputs(model, image_size)
    if isinstance(model, Classifier):
        if model.architecture.get("config", {}).get("model_type") == "udop":
            raise InputError(
                "UDOP cannot be exported to ONNX, because its tensor shapes depend on the input "
                "tokens. Use --to transformers."
            )
        program = _export_module(_Softmax(preprocess, CalibratedModel(model)), inputs)
        if model.ocr_language:
            write_tokenizer(model.architecture, directory)
    elif model.student is None:
        program = _export_module(_Softmax(preprocess, model.teacher, model.teacher_weight), inputs)
    else:
        student = _StudentStage(preprocess, GatedStudent(model.student, model.gate))
        program = _export_cascade(model, student, inputs["pages"])
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    _save_program(program, directory / "model.onnx")
    resize = _Resize(model.stored_image_size, image_size, color=model.color)
    image = torch.zeros((300, 200, 3), dtype=torch.uint8)
    _save_program(_export_module(resize, {"image": image}, "pages"), directory / "resize.onnx")


def create_dummy_inputs(model: Classifier | Cascade, image_size: int) -> dict[str, Tensor]:
    """Return a batch of inputs for `model`, by ONNX input name."""
    shape = (2, image_size, image_size, *([3] if model.color else []))
    inputs = {"pages": torch.zeros(shape, dtype=torch.uint8)}
    if isinstance(model, Classifier) and model.ocr_language:
        shape = (2, model.architecture["tokens"], TOKEN_COLUMN_COUNT)
        inputs["tokens"] = torch.ones(shape, dtype=torch.int32)
    return inputs


def _save_program(program: Any, path: Path) -> None:
    for node in program.model.graph.all_nodes():
        # Node metadata contains stack traces with local paths.
        node.metadata_props.clear()
    program.save(path)


def _export_module(
    module: nn.Module, inputs: dict[str, Tensor], output_name: str = _OUTPUT_NAME
) -> Any:
    """Return the `ONNXProgram` of `module`, with the `_DYNAMIC_AXES` of each input."""
    for submodule in module.modules():
        if hasattr(submodule, "set_attn_implementation"):
            # The exporter cannot reshape the fused attention kernel's output, due to its strides.
            submodule.set_attn_implementation("eager")  # type: ignore[operator]
    shapes = tuple(dict(enumerate(torch.export.dims(*_DYNAMIC_AXES[name]))) for name in inputs)
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            module.cpu().eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[output_name],
            dynamic_shapes=(shapes,),
            dynamo=True,
            verbose=False,
        )


def _export_cascade(cascade: Cascade, student: _StudentStage, pages: Tensor) -> Any:
    """Join the two stages with an `If` node, so that the encoder runs only on gated pages.

    `torch.cond` cannot do that, because it cannot trace the hooks of transformers.
    """
    from onnxscript import ir

    program = _export_module(student, {"pages": pages})
    teacher_inputs = {
        "pages": pages,
        "logits": torch.zeros(len(pages), len(cascade.classes)),
        "indices": torch.arange(len(pages)),
    }
    graph = program.model.graph
    then_branch = _export_module(_TeacherStage(cascade), teacher_inputs).model.graph
    probabilities, is_any_gated, *stage_outputs = graph.outputs
    ir.convenience.replace_all_uses_with(then_branch.inputs, stage_outputs)
    then_branch.inputs.clear()
    # Names must be unique across both graphs.
    weights = [then_branch.initializers.pop(name) for name in list(then_branch.initializers)]
    for value in (*weights, *(output for node in then_branch for output in node.outputs)):
        value.name = f"teacher/{value.name}"
    for value in weights:
        graph.register_initializer(value)

    def create_output(name: str) -> Any:
        return ir.Value(name=name, shape=probabilities.shape, type=probabilities.type)

    probabilities.name = "student/probabilities"
    identity = ir.node("Identity", [probabilities], outputs=[create_output("student/output")])
    else_branch = ir.Graph([], identity.outputs, nodes=[identity], name="student")
    branches = {"then_branch": then_branch, "else_branch": else_branch}
    if_node = ir.node("If", [is_any_gated], branches, outputs=[create_output(_OUTPUT_NAME)])
    graph.append(if_node)
    graph.outputs[:] = if_node.outputs
    return program
