"""TensorBoard's charts and hyperparameter table refer to metrics that the run logs."""

import re

from support.command_line import run_on_cpu
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData


def test_layout_and_hyperparameters_name_logged_metrics(policy, data_path):
    run_on_cpu(f"fit --model.policy {policy} --model.lora.r 2 --model.objective dpo --data.path {data_path}")
    events = EventAccumulator("lightning_logs/version_0").Reload()
    tags = events.Tags()["scalars"]
    assert {tag.partition("/")[0] for tag in tags} == {"dashboard", "eval", "train"}
    first_curve, losses = (
        [event.value for event in events.Scalars(tag)] for tag in (min(tags), "train/loss")
    )
    assert first_curve == losses
    assert len(events.Scalars("eval/loss")) == 1

    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    curves = {
        chart.title: [tag for pattern in chart.multiline.tag for tag in tags if re.match(pattern, tag)]
        for category in layout.category
        for chart in category.chart
    }
    assert all(curves.values())
    assert curves["Loss"] == ["train/loss", "eval/loss"]

    summaries = events.PluginTagToContent("hparams")
    assert events.Scalars("dashboard/val_loss")[0].value == events.Scalars("eval/loss")[0].value
    values = HParamsPluginData.FromString(
        summaries["_hparams_/session_start_info"]
    ).session_start_info.hparams
    assert (values["objective"].string_value, values["uncertainty"].string_value) == ("dpo", "None")
    assert (values["lora.r"].number_value, values["learning_rate"].number_value) == (2, 1e-4)
