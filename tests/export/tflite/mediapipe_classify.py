"""Print each image's categories as JSON. Run it in MediaPipe's environment, with MODEL LOCALE IMAGE..."""

import json
import sys

import mediapipe as mp

model, locale, *paths = sys.argv[1:]
options = mp.tasks.vision.ImageClassifierOptions(mp.tasks.BaseOptions(model), display_names_locale=locale)
with mp.tasks.vision.ImageClassifier.create_from_options(options) as classifier:
    results = [classifier.classify(mp.Image.create_from_file(path)).classifications[0].categories for path in paths]
print(json.dumps([[vars(category) for category in categories] for categories in results]))
