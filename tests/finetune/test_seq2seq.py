import pickle

import numpy as np
import pytest
import transformers as tf
from rouge_score.rouge_scorer import RougeScorer

from skctx import Seq2SeqFineTuner
from skctx.metrics import rouge_score
from tests.finetune.test_parity import assert_same_gradients, prepare_training
from tests.tiny import SENTENCES, WORDS, build_checkpoint

TEXTS = [text[:50] for text in SENTENCES[:6]]


@pytest.fixture(scope="module", params=["t5", "bart"])
def model(request, tmp_path_factory):
    return build_checkpoint(request.param, tmp_path_factory.mktemp("seq2seq"), auto=tf.AutoModelForSeq2SeqLM)


def generate_reference(name, texts, **options):
    tokenizer, model = tf.AutoTokenizer.from_pretrained(name), tf.AutoModelForSeq2SeqLM.from_pretrained(name)
    outputs = (model.generate(**tokenizer(text, return_tensors="pt"), **options)[0] for text in texts)
    return [tokenizer.decode(output, skip_special_tokens=True) for output in outputs]


def test_loss_and_gradients(model):
    estimator, y = Seq2SeqFineTuner(model, prefix="say: "), [t[::3] for t in TEXTS]
    network, task, data = prepare_training(estimator, TEXTS, y)
    total, weight = estimator._compute_loss(network, task, data, 1000)
    tokenizer, reference = tf.AutoTokenizer.from_pretrained(model), tf.AutoModelForSeq2SeqLM.from_pretrained(model)
    rows = [tokenizer(f"say: {text}", text_target=target) for text, target in zip(TEXTS, y, strict=True)]
    loss = reference(**tf.DataCollatorForSeq2Seq(tokenizer)(rows)).loss
    assert_same_gradients(network.model, reference, total, weight, loss)


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("num_beams", [1, 3])
def test_generation_equals_unbatched_transformers(model, num_beams):
    options = {"num_beams": num_beams, "max_new_tokens": 6}
    actual = Seq2SeqFineTuner.from_pretrained(model).set_params(**options).predict(TEXTS)
    assert actual.tolist() == generate_reference(model, TEXTS, **options)


def test_fit_learns_targets_and_model_round_trips(model, tmp_path):
    X, y = WORDS[20:23] * 8, [" ".join(WORDS[i : i + 3]) for i in (30, 40, 50)] * 8
    tuner = Seq2SeqFineTuner(model, learning_rate=0.02, epochs=80, batch_size=24, random_state=0)
    assert tuner.fit(X, y, X_val=X[:3], y_val=y[:3]).score(X, y) == 1
    assert tuner.history_["validation_score"][0] < -3 < tuner.history_["validation_score"].max() < 0
    tuner.save_pretrained(tmp_path)
    assert generate_reference(tmp_path, X[:3], max_new_tokens=20) == y[:3]
    assert pickle.loads(pickle.dumps(tuner)).predict(X[:3]).tolist() == y[:3]
    assert tuner.predict([]).shape == (0,)
    assert tuner.set_params(max_new_tokens=20).predict(["", "</s>"]).shape == (2,)


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_the_prefix_is_saved(model, tmp_path):
    tuner = Seq2SeqFineTuner(model, prefix="say: ", epochs=1).fit(["a"], ["b"])
    assert Seq2SeqFineTuner.from_pretrained(tuner.encoder_).prefix == "say: "
    tuner.set_params(prefix="the: ").save_pretrained(tmp_path)
    loaded = Seq2SeqFineTuner.from_pretrained(tmp_path).set_params(max_new_tokens=5)
    assert loaded.prefix == "the: "
    assert loaded.predict(TEXTS).tolist() == generate_reference(
        tmp_path, [f"the: {text}" for text in TEXTS], max_new_tokens=5
    )


def test_truncated_output_warns_even_with_forced_eos(model):
    with pytest.warns(UserWarning, match=r"cut short, such as rows \[0\]"):
        Seq2SeqFineTuner.from_pretrained(model).set_params(max_new_tokens=3).predict(TEXTS[:1])


def test_long_input_raises_unless_truncation_is_requested(model, bert):
    tuner, long_text = Seq2SeqFineTuner(model, epochs=1, max_length=20), "the " * 30
    with pytest.raises(ValueError, match=r'X\[1\] is longer than the 20 tokens.*"truncate"'):
        tuner.fit(["a", long_text], ["b", "c"])
    with pytest.raises(ValueError, match=r"y\[1\] is longer"):
        tuner.fit(["a", "b"], ["c", long_text])
    with pytest.raises(ValueError, match="long_text='window'"):
        tuner.set_params(long_text="window").fit(["a"], ["b"])
    assert len(tuner.set_params(long_text="truncate").fit([long_text], [long_text]).history_) == 1
    with pytest.raises(ValueError, match="not a T5 or a BART"):
        Seq2SeqFineTuner(bert).fit(["a"], ["b"])


@pytest.mark.hub
def test_real_t5():
    name, prefix = "google-t5/t5-small", "translate English to French: "
    t5 = Seq2SeqFineTuner.from_pretrained(name).set_params(prefix=prefix, num_beams=2)
    expected = generate_reference(name, [prefix + text for text in SENTENCES[:4]], num_beams=2, max_new_tokens=256)
    assert t5.predict(SENTENCES[:4]).tolist() == expected
    with pytest.warns(UserWarning, match=r"cut short, such as rows \[1\]"):
        t5.set_params(max_new_tokens=6).predict(["Yes.", SENTENCES[0]])


def test_rouge_equals_reference_on_ascii_and_supports_other_scripts():
    scorer, ascii_texts = RougeScorer(["rougeL"]), [text for text in SENTENCES[:30] if text.isascii()]
    references = [ascii_texts[i : i + 3] for i in range(1, 11)]
    expected = [
        scorer.score_multi(candidates, text)["rougeL"].fmeasure
        for candidates, text in zip(references, ascii_texts, strict=False)
    ]
    assert rouge_score(references, ascii_texts[:10]) == pytest.approx(np.mean(expected))
    assert rouge_score(["東京は晴れ", "Да, конечно"], ["東京は晴れ", "да"]) == pytest.approx((1 + 2 / 3) / 2)
