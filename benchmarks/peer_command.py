"""What a careful user would write in place of `evaluate` or `predict`, on an exported model.

python -m benchmarks.peer_command MODEL.onnx FOLDER PREPROCESSING_JSON
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import torch
from torchvision import datasets
from torchvision.transforms import v2

if __name__ == "__main__":
    model, folder, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    side = settings["image_size"][0]
    steps = [v2.Resize(int(side / settings["crop_fraction"])), v2.CenterCrop(side)]
    steps = steps if settings["crop_fraction"] < 1 else []
    images = datasets.ImageFolder(folder, v2.Compose([*steps, v2.PILToTensor()]))
    mean, std = (255 * torch.tensor(settings[name])[:, None, None] for name in ("mean", "std"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options)
    batch, name = session.get_inputs()[0].shape[0], session.get_inputs()[0].name
    hits = 0
    for pixels, labels in torch.utils.data.DataLoader(images, batch, num_workers=2):
        (logits,) = session.run(None, {name: ((pixels - mean) / std).numpy()})
        hits += (logits.argmax(-1) == labels.numpy()).sum(-1)
    print(hits)
