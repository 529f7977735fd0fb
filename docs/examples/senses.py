"""Cluster the senses of "crane" and "broke" in layers 0 and -2. The sentences are model-written."""

import argparse

import matplotlib.pyplot as plt

from skctx.inspection import WordSenseDisplay

CRANE_SENTENCES = [
    "A crane waded through the marsh, looking for frogs.",
    "The crane spread its wings and flew south.",
    "At dawn we heard a crane calling to its mate.",
    "The crane laid two eggs in a nest of reeds.",
    "Birdwatchers came to see the rare crane feed its chicks.",
    "A grey crane stood on one leg by the lake.",
    "Each autumn the crane migrates with the geese.",
    "The fox crept up on the crane as it preened its feathers.",
    "A crane lifted the steel beam to the tenth floor.",
    "The crane unloaded containers from the ship.",
    "At noon we saw a crane hoist the piano onto the roof.",
    "The crane collapsed on the building site.",
    "Engineers had to hire a bigger crane for the bridge.",
    "A yellow crane towered over the docks.",
    "Each morning the crane is inspected by its operator.",
    "The workers hooked the load to the crane with a cable.",
]
BROKE_SENTENCES = [
    "The vase broke when it hit the floor.",
    "She broke a glass while washing up.",
    "A falling branch broke the window.",
    "He dropped the plate and it broke in two.",
    "The company broke the law for years.",
    "She broke her promise to come home.",
    "Both sides broke the terms of the treaty.",
    "He broke every rule in the book.",
    "I was broke by the end of the month.",
    "The students were too broke to pay the rent.",
    "After the divorce he was flat broke.",
    "We are broke until the next paycheck.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-bert/bert-base-uncased")
args = parser.parse_args()

figure, axes_grid = plt.subplots(2, 2, figsize=(14, 10), layout="constrained")
cases = [("crane", CRANE_SENTENCES, 2), ("broke", BROKE_SENTENCES, 3)]
for axes, (word, texts, n_senses) in zip(axes_grid, cases, strict=True):
    for ax, layer in zip(axes, (0, -2), strict=True):
        display = WordSenseDisplay.from_estimator(args.model, texts, word, layer=layer, n_clusters=n_senses, ax=ax)
        print(f"{word}, layer {layer:2}: clusters {display.data['cluster'].tolist()}")
figure.savefig("senses.png")
print("The picture is in senses.png")
