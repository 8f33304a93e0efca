"""Writes data/: scikit-learn's estimators as skl2onnx gives them, with their own predictions.

It needs skl2onnx, which the tests do not: `python tests/frontends/onnx/export_estimators.py`.
"""

from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, neural_network, preprocessing, svm
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline

DATA = Path(__file__).parent / "data"

if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(70, 3)).astype(np.float32)
    value = x[:, 0] - x[:, 1] * x[:, 2]
    two, three = 10 * (value > 0), 10 * np.digitize(value, [-0.5, 0.5])
    small = {"n_estimators": 3, "max_depth": 3, "random_state": 0}
    prepared = [impute.SimpleImputer(), preprocessing.StandardScaler(), preprocessing.Normalizer()]
    estimators = {
        "logistic": (make_pipeline(*prepared, linear_model.LogisticRegression()), three),
        "perceptron": (neural_network.MLPClassifier([4], solver="lbfgs", alpha=1, random_state=0), two),
        "svr": (svm.SVR(), value),
        "forest": (ensemble.RandomForestClassifier(**small), three),
        "binary-forest": (ensemble.RandomForestClassifier(**small), two),
        "boosted": (ensemble.GradientBoostingRegressor(**small), value),
        "binary-boosted": (ensemble.GradientBoostingClassifier(**small), two),
    }
    answers = {}
    for name, (estimator, y) in estimators.items():
        estimator.fit(x[10:], y[10:])
        answers[name] = (estimator.predict_proba if is_classifier(estimator) else estimator.predict)(x[:10])
        (DATA / f"sklearn-{name}.onnx").write_bytes(to_onnx(estimator, x[:1]).SerializeToString())
    np.savez(DATA / "sklearn.npz", x=x[:10], **answers)
