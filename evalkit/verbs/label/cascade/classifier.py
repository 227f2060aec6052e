"""The student's classifier: TF-IDF over words and character n-grams, and a linear SVM.

Run as a script, it serves the calls that `ClassifierProcess` writes to its standard input.
"""

import pickle
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_NGRAM_CHARS = 300  # of a text; words are taken from all of it
_MAX_FEATURES = 50_000  # of each kind
_VOCABULARY_FROM = 3_000_000  # features in all, of the first texts
_MAX_CLASSES = 300
_WORD_WEIGHT = 0.7  # against character n-grams
_NAME_WEIGHT = 3  # against a row
_TEXTS_PER_BATCH = 5000
_CJK = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each character is a word
_WORD = rf"[{_CJK}]|[^\W{_CJK}]+|[^\w\s]|^"


class Guesses(NamedTuple):
    """A class for each text, and its margin over the next best."""

    classes: NDArray[np.int64]
    margins: NDArray[np.float64]


def feature_count(text: str) -> int:
    """Estimate how many features a text has, which is what it costs in memory and time."""
    return 2 + int(1.4 * min(len(text), _NGRAM_CHARS) + len(text) / 3)


class Classifier:
    """Learns from some texts of a pool, whose features it keeps."""

    def load(self, pool: Sequence[str]) -> None:
        """Choose the vocabulary, and compute the features of the pool, which is in random order."""
        from scipy.sparse import vstack
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import FeatureUnion

        shared = {"sublinear_tf": True, "max_features": _MAX_FEATURES, "dtype": np.float32}
        words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=_WORD, **shared)
        ngrams = TfidfVectorizer(
            analyzer="char_wb",
            ngram_range=(3, 4),
            preprocessor=lambda text: f"{text[:_NGRAM_CHARS].lower()} .",  # never without one
            **shared,
        )
        self._vectorizer = FeatureUnion(
            [("words", words), ("ngrams", ngrams)], transformer_weights={"words": _WORD_WEIGHT}
        )
        first = int(np.searchsorted(np.cumsum([*map(feature_count, pool)]), _VOCABULARY_FROM)) + 1
        parts = [self._vectorizer.fit_transform(pool[:first])]
        parts += map(self._vectorizer.transform, _in_batches(pool[first:], len(pool) - first))
        self._pool = vstack(parts, format="csr")

    def fit(
        self, places: NDArray[np.int64], classes: NDArray[np.int64], names: list[str]
    ) -> Guesses:
        """Learn the classes of the texts at these places of the pool, and guess for all of it.

        Each class's name is one more example of it, which helps where a class has few.
        """
        from scipy.sparse import vstack
        from sklearn.svm import LinearSVC

        self._classes = np.sort([n for n, _ in Counter(classes).most_common(_MAX_CLASSES)])
        if len(self._classes) > 1:
            is_kept = np.isin(classes, self._classes)
            named = self._vectorizer.transform([names[n].replace("_", " ") for n in self._classes])
            features = vstack([self._pool[places[is_kept]], named], format="csr")
            weights = np.repeat([1, _NAME_WEIGHT], [is_kept.sum(), len(self._classes)])
            svm = LinearSVC(C=0.6, tol=0.01, dual=True, class_weight="balanced", random_state=0)
            with warnings.catch_warnings(action="ignore"):  # that it has not converged, and such
                svm.fit(features, np.concatenate([classes[is_kept], self._classes]), weights)
            self._weights = np.ascontiguousarray(svm.coef_.T, np.float32), svm.intercept_
        parts = map(self._guess, _in_batches(self._pool, self._pool.shape[0]))
        return Guesses(*map(np.concatenate, zip(*parts, strict=True)))

    def guess(self, texts: Sequence[str]) -> Guesses:
        """Guess the classes of further texts."""
        return self._guess(self._vectorizer.transform(texts))

    def _guess(self, features: Any) -> Guesses:
        """Return the best class for each row of features, and its margin over the second best."""
        if len(self._classes) == 1:
            return Guesses(self._classes.repeat(features.shape[0]), np.zeros(features.shape[0]))
        scores = features @ self._weights[0] + self._weights[1]
        if len(self._classes) == 2:  # a binary SVM has one column
            scores = np.hstack([-scores, scores])
        second, best = np.partition(scores, -2)[:, -2:].T
        return Guesses(self._classes[scores.argmax(axis=1)], best - second)


def _in_batches(rows: Any, count: int) -> Any:
    return (rows[at : at + _TEXTS_PER_BATCH] for at in range(0, count, _TEXTS_PER_BATCH))


def _serve() -> None:
    """Answer calls until the parent closes the pipe, or dies."""
    classifier = Classifier()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(tuple(getattr(classifier, method)(*arguments) or ()), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
