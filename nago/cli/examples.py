"""The examples in the help. From top to bottom they work, given a folder my-images and a file my_plugin.py."""

EXAMPLES = {
    "auto": ["nago auto --dataset digits --max-hours 0.02 --output runs/auto"],
    "search": [
        "nago search --dataset digits --space hnag-small --max-epochs 2 --trials 4 --output runs/s1",
        "nago search runs/s1 --trials 6 --baseline speedrun",
    ],
    "refine": ["nago refine runs/s1 --method random --pool 8 --trials 2 --output runs/refined"],
    "sample": ["nago sample runs/s1 -n 2 --output archs", "nago sample --preset cifar10 --output paper.json"],
    "train": [
        "nago train runs/s1 --epochs 5 --output runs/final",
        "nago train speedrun --dataset digits --epochs 5 --output runs/baseline",
    ],
    "status": ["nago status runs/s1 --watch", "nago status runs/final"],
    "report": ["nago report runs/s1 --format hpbandster", "nago report runs/final runs/baseline --output both.html"],
    "cancel": ["nago cancel runs/s1"],
    "import-hpbandster": ["nago import-hpbandster runs/s1/report/hpbandster --output runs/old"],
    "eval": ["nago eval runs/final"],
    "predict": ["nago predict runs/final my-images --output predictions.csv"],
    "export": ["nago export runs/final --output model.onnx"],
    "info": ["nago info runs/final --latency"],
    "draw": ["nago draw runs/final --output network.png"],
    "check": ["nago data check my-images"],
    "list": ["nago list methods"],
    "check-plugin": ["nago check-plugin my_plugin.py"],
    "bench": ["nago bench --generator paper --path plain --max-params 100k --steps 1"],
    "doctor": ["nago doctor"],
}
