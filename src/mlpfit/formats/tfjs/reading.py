"""From a layers model or a graph model to a `Net`."""

import re

from mlpfit.formats import names
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.document import Document
from mlpfit.formats.keras.layers import Source, translate
from mlpfit.formats.keras.steps import steps_of
from mlpfit.formats.tfjs import folder, metadata
from mlpfit.formats.tfjs.folder import Tensors
from mlpfit.net.net import Net


def is_tfjs(data: Cursor) -> bool:
    return bool(data.get("modelTopology") or data.get("weightsManifest"))


def read(document: Document) -> Net:
    form = document.data.get("format", "layers-model")
    if form.value not in ("layers-model", "graph-model"):
        raise form.fault("but must be 'layers-model' or 'graph-model'")
    data, tensors = folder.read(document.file)
    if data["modelTopology"].get("node"):  # Early converters wrote no format.
        from mlpfit.formats.tfjs import graph_model  # No other JSON format needs all that it does.

        return graph_model.read(data, tensors)
    ours = data.get("userDefinedMetadata")
    source = _source(data, tensors, ours)
    # A net that we saved over a model of ml5.js's has the scaling in its weights by now.
    is_ours = data.get("generatedBy").value == "mlpfit" or ours.get("mlpfit")
    found = metadata.NONE if is_ours else metadata.beside(document.file)
    builder = translate(source, first=found.scale_inputs)
    if source.are_weights_named:
        tensors.check_all_taken()
    return names.with_note(found.finish(builder), ours)


def _source(data: Cursor, tensors: Tensors, ours: Cursor) -> Source:
    topology = data["modelTopology"]
    config = topology.get("model_config") or topology
    return Source(
        config=config,
        take=tensors.take,
        is_keras_3=_is_keras_3(data, config),
        are_weights_named=not tensors.are_from_keras_file,
        is_for_tfjs=True,
        own_options=ours.get("mlpfit").get("layers"),
    )


def _is_keras_3(data: Cursor, config: Cursor) -> bool:
    version = data["modelTopology"].get("keras_version") or data.get("generatedBy", "")
    major = re.match(r"(?:keras v)?(\d{1,3})\.", version.text())
    if major:
        return int(major[1]) >= 3
    return bool(steps_of(config)[0].config.get("batch_shape"))
