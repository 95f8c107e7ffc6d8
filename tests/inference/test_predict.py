"""Row independence, error isolation and cancellation in `predict`."""

from concurrent.futures import CancelledError
from itertools import count

import pytest

from relit_hf import predict
from relit_hf.inference.cancellation import cancel_when
from relit_hf.inference.predict import predict_or_error
from relit_hf.rows import Row, RowError, to_rows
from tests.tiny import CHAT_TEMPLATE, create_model_for_rows, create_tiny_model, make_lookup_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*limit of tokens")


@pytest.mark.parametrize("options", [{"choices": ["True", "False"]}, {"max_new_tokens": 4}])
def test_prediction_is_independent_of_contexts_in_other_rows(options):
    model = create_tiny_model()
    rows = [{"question": "Ann is red"}, {"question": "Bob is red", "context": "Bob is blue."}, {"question": "Cat"}]
    for row, prediction in zip(rows, predict(model, rows, **options), strict=True):
        (expected,) = predict(model, [row], **options)
        assert prediction.text == expected.text
        assert prediction.probabilities == pytest.approx(expected.probabilities, abs=1e-5)


@pytest.mark.parametrize("expression", ["raise_exception('No system role')", "messages + 1"])
def test_chat_template_error_affects_one_row(expression):
    user, assistant, system = ({"role": role, "content": "Ann"} for role in ("user", "assistant", "system"))
    model = create_model_for_rows([{"messages": [user, assistant]}])
    model.tokenizer.chat_template = f"{{% if messages[0].role == 'system' %}}{{{{ {expression} }}}}{{% endif %}}"
    model.tokenizer.chat_template += CHAT_TEMPLATE
    rows = to_rows([{"messages": [user]}, {"messages": [system, user]}], need_answers=False)
    prediction, error = predict_or_error(model, rows, max_new_tokens=2)
    assert prediction.text == predict(model, rows[:1], max_new_tokens=2)[0].text
    assert isinstance(error, RowError) and str(error).startswith("Row 2: the chat template rejected")


def test_token_without_embedding_affects_one_row():
    model = create_model_for_rows(make_lookup_rows(4))
    model.tokenizer.add_tokens([f"<new {index}>" for index in range(400)])
    prediction, error = predict_or_error(model, [Row(1, "Ann", "Bob."), Row(2, "<new 399>", "Bob.")])
    assert prediction.text in ("True", "False")
    assert str(error).startswith("Row 2: The tokenizer has the token")


def test_generation_stops_when_cancelled():
    check_counter = count()
    with cancel_when(lambda: next(check_counter) == 1), pytest.raises(CancelledError):
        predict(create_tiny_model(), ["Ann is"], max_new_tokens=50)
    assert next(check_counter) == 2
