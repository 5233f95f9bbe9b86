"""Prints what TensorBoard's own reader finds under a folder of logs, a value a line."""

import sys

from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer


def main() -> None:
    logs = EventMultiplexer(size_guidance={"scalars": 0, "histograms": 0, "tensors": 0})
    logs.AddRunsFromDirectory(sys.argv[1]).Reload()
    for run, tags in sorted(logs.Runs().items()):
        for tag in tags["scalars"]:
            for point in logs.Scalars(run, tag):
                print(run, tag, point.step, point.value)
        for tag in tags["histograms"]:
            for point in logs.Histograms(run, tag):
                bins = point.histogram_value
                print(run, tag, point.step, bins.min, bins.num, bins.bucket_limit, bins.bucket)
        for tag in tags["tensors"]:
            plugin = logs.SummaryMetadata(run, tag).plugin_data.plugin_name
            for point in logs.Tensors(run, tag):
                print(run, tag, point.step, plugin, point.tensor_proto.string_val[0].decode())


if __name__ == "__main__":
    main()
