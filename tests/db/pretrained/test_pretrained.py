"""Pretrained models through SQL. They are in one file, so that one worker imports the libraries."""

import json
import re
import shutil
import subprocess
import zlib

import numpy as np
import psycopg
import pytest
from sklearn import metrics

import madgpu
from madgpu.cli.main import main
from tests.helpers import paths, tiny_models
from tests.helpers.background import Submitted
from tests.helpers.database import Database, eventually
from tests.helpers.doc_examples import examples, run_example
from tests.helpers.pictures import as_file, deep_file, insert
from tests.helpers.tiny_models import WORDS, cosines

PROMPTS = {"query": "query: ", "passage": "passage: "}
OF_PGVECTOR = "vector_cosine_ops", "::vector"
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(WORDS, n)) for n in RANDOM.integers(1, 30, 40)]
TEXTS += ["", ' a "quoted", \\ (odd) text\né中 ', " ".join(RANDOM.choice(WORDS, 300))]
FILES = [as_file(RANDOM.integers(0, 255, (20 + n, 30, 3))) for n in range(5)]
FILES += [as_file(RANDOM.integers(0, 255, (9, 9)), "JPEG")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, head = tmp_path_factory.mktemp("models"), "ForSequenceClassification"
    return {
        "embedder": tiny_models.embedder(root / "embedder", prompts=PROMPTS),
        "sentiment": tiny_models.text_model(root / "sentiment", head, ["Bad", "Good"]),
        "reranker": tiny_models.text_model(root / "reranker", head, ["score"]),
        "eye": tiny_models.picture_model(root / "eye"),
        "animals": tiny_models.picture_model(root / "animals", "ForImageClassification"),
    }


@pytest.fixture(scope="module")
def client(shared_db, folders):
    eventually(shared_db.recovered)
    client = madgpu.connect(shared_db.connection, progress=False, dataframes=False)
    for name, folder in folders.items():
        client.import_pretrained(name, folder)
    shared_db.run("CREATE TABLE notes (id int, body text, label int)")
    insert(shared_db, "notes", [(n, t, n % 2) for n, t in enumerate([*TEXTS, None])])
    shared_db.run("CREATE TABLE snaps (id int, file bytea)")
    insert(shared_db, "snaps", enumerate([*FILES, b"not a picture", FILES[0][:60], b"", None]))
    return client


def answers(db, function, model, source, column="embedding", **options):
    db.call(function, model, source, "answers", "id", {"replace": True, **options})
    return db.column(f"SELECT {column} FROM answers ORDER BY id")


def test_embed_gives_the_librarys_vectors_with_the_document_prompt(db, client, folders):
    *found, last = answers(db, "embed", "embedder", "notes")
    expected = tiny_models.vectors(folders["embedder"], TEXTS, "passage: ")
    assert last is None and np.allclose(found, expected, atol=1e-5)
    assert db.said('1 texts in "body" were cut, because the model reads only 48 tokens')
    assert db.said('1 rows have a NULL in "body"')
    bare = answers(db, "embed", "embedder", "notes", prompt="")[:-1]
    assert np.allclose(bare, tiny_models.vectors(folders["embedder"], TEXTS), atol=1e-5)
    assert not np.allclose(bare, expected, atol=1e-2)


def test_an_embedder_cuts_its_vectors_and_skips_its_dropout(db, client, folders, tmp_path):
    library = tiny_models.libraries()[2]
    model = library.SentenceTransformer(str(folders["embedder"]), device="cpu", truncate_dim=5)
    model.append(library.sentence_transformer.modules.Dropout(0.5))
    model.save(str(tmp_path), create_model_card=False)
    client.import_pretrained("shortened", tmp_path)
    found = answers(db, "embed", "shortened", "notes")[:-1]
    assert np.shape(found) == (len(TEXTS), 5)
    assert np.allclose(found, tiny_models.vectors(tmp_path, TEXTS, "passage: "), atol=1e-5)


@pytest.mark.long
def test_every_worker_takes_a_share_on_its_own_gpu(parallel, client, folders, configure):
    configure(simulated_gpus=3)
    found = answers(parallel, "embed", "embedder", "notes", device="gpu", **parallel.several())
    expected = tiny_models.vectors(folders["embedder"], TEXTS, "passage: ")
    assert np.allclose(found[:-1], expected, atol=1e-5)
    latest = "SELECT gpu_uuids FROM madgpu.usage ORDER BY finished_at DESC LIMIT 1"
    assert len(parallel.value(latest)) == 3


def test_chunks_cover_a_long_text_and_nothing_is_cut(db, client, folders):
    chunks = {"tokens": 20, "overlap": 5}
    count = client.embed("embedder", "notes", "pieces", chunks=chunks, replace=True)
    rows = db.rows("SELECT * FROM pieces ORDER BY id, chunk_index")
    assert count == len(rows) and not db.said("were cut")
    assert list(rows[0]) == ["id", "label", "chunk_index", "chunk", "embedding"]
    long = [row["chunk"].split() for row in rows if row["id"] == len(TEXTS) - 1]
    assert {len(words) for words in long[:-1]} == {20}
    assert long[0] + [word for words in long[1:] for word in words[5:]] == TEXTS[-1].split()
    *rows, last = rows
    assert (last["chunk_index"], last["chunk"], last["embedding"]) == (0, None, None)
    expected = tiny_models.vectors(folders["embedder"], [r["chunk"] for r in rows], "passage: ")
    assert np.allclose([row["embedding"] for row in rows], expected, atol=1e-5)


def test_a_classifier_predicts_and_is_measured(db, client, folders):
    expected = np.array(tiny_models.text_probabilities(folders["sentiment"], TEXTS))
    *rows, last = sorted(client.predict("sentiment", "notes"), key=lambda row: row["id"])
    assert np.allclose([row["probabilities"] for row in rows], expected, atol=1e-5)
    assert [row["prediction"] for row in rows] == [["Bad", "Good"][n] for n in expected.argmax(1)]
    assert last["prediction"] is None
    labels = np.arange(len(TEXTS)) % 2
    found = client.evaluate("sentiment", "notes", metrics=["accuracy", "auc"])
    assert found["rows"] == len(TEXTS)
    assert found["loss"] == pytest.approx(metrics.log_loss(labels, expected[:, 1]), abs=1e-4)
    assert found["metrics"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, expected.argmax(1)),
            "auc": metrics.roc_auc_score(labels, expected[:, 1]),
        }
    )
    assert db.said('in column "label", 0 is "Bad", 1 is "Good"')


def test_reports_match_a_label_in_any_case(db, client, table):
    rows = "SELECT id, body, (ARRAY['BAD', 'good'])[label + 1] AS mood, 5 AS other FROM notes"
    table("moods", f"AS {rows} WHERE body IS NOT NULL", "VIEW")
    cells = client.confusion_matrix("sentiment", "moods", label="mood")
    assert sum(cell["rows"] for cell in cells if cell["actual"] == "Good") == len(TEXTS) // 2
    with pytest.raises(madgpu.MadgpuError, match='the model\'s classes are "Bad", "Good"'):
        client.evaluate("sentiment", "moods", label="other", column="body")


def test_a_cross_encoder_scores_pairs(db, client, folders, table):
    table("pairs", "AS SELECT id, 'good tea'::text AS query, body AS document FROM notes", "VIEW")
    expected = tiny_models.pair_scores(folders["reranker"], [("good tea", t) for t in TEXTS])
    *found, last = answers(db, "predict", "reranker", "pairs", "prediction")
    assert last is None and np.allclose(found, expected, atol=1e-5)


def test_pictures_are_embedded_and_classified_and_bad_files_spare_the_rest(db, client, folders):
    found = answers(db, "embed", "eye", "snaps")
    expected = tiny_models.picture_outputs(folders["eye"], FILES).pooler_output
    assert found[len(FILES) :] == [None] * 4
    assert np.allclose(found[: len(FILES)], expected, atol=1e-5)
    assert db.said('3 rows have an unreadable value in "file"')
    found = answers(db, "predict", "animals", "snaps", "probabilities")[: len(FILES)]
    kind = "AutoModelForImageClassification"
    logits = tiny_models.picture_outputs(folders["animals"], FILES, kind).logits
    assert np.allclose(found, logits.softmax(-1), atol=1e-5)
    grey = RANDOM.integers(0, 255, (16, 16))
    eight, sixteen = client.embed("eye", {"file": [as_file(grey), deep_file(grey * 257)]})
    assert eight["embedding"] == pytest.approx(sixteen["embedding"], abs=1e-6)


def test_a_classifiers_backbone_embeds_without_a_random_pooler(db, client, folders):
    client.import_pretrained("backbone", folders["animals"], task="embedding")
    expected = tiny_models.picture_outputs(folders["animals"], FILES).last_hidden_state[:, 0]
    assert np.allclose(answers(db, "embed", "backbone", "snaps")[: len(FILES)], expected, atol=1e-5)


def test_a_refresh_follows_the_texts_the_options_and_the_model(db, client, tmp_path, table):
    storage = " WITH (appendonly = true)" * db.greenplum
    table("drafts", f"{storage} AS SELECT * FROM notes")
    db.run("CREATE TABLE current_model (LIKE embedder); INSERT INTO current_model TABLE embedder")

    def refresh(**options):
        return client.embed("current_model", "drafts", "draft_vectors", key="id", **options)

    assert refresh() == len(TEXTS) + 1
    jobs = db.value("SELECT count(*) FROM madgpu.usage")
    assert refresh() == 0 and db.value("SELECT count(*) FROM madgpu.usage") == jobs
    db.run("UPDATE drafts SET body = 'sweet' WHERE id = 1; UPDATE drafts SET label = 7")
    assert refresh() == 1
    assert refresh(prompt="query") == len(TEXTS) + 1
    client.import_pretrained("current_model", tiny_models.embedder(tmp_path / "m", 1), replace=True)
    assert refresh() == len(TEXTS) + 1
    expected = answers(db, "embed", "current_model", "drafts")
    found = db.column("SELECT embedding FROM draft_vectors WHERE label = 7 ORDER BY id")
    assert np.allclose(found[:-1], expected[:-1], atol=1e-5)


def test_a_refresh_replaces_all_chunks_of_a_changed_text(db, client, table):
    table("essays", "AS SELECT * FROM notes")
    options = {"key": "id", "chunks": True}
    assert client.embed("embedder", "essays", "essay_chunks", **options) > len(TEXTS) + 5
    assert client.embed("embedder", "essays", "essay_chunks", **options) == 0
    db.run("UPDATE essays SET body = 'tea' WHERE length(body) > 500")
    assert client.embed("embedder", "essays", "essay_chunks", **options) == 1
    assert db.value("SELECT count(*) FROM essay_chunks") == len(TEXTS) + 1


def test_the_models_view_and_the_descriptions_know_the_model(db, client, folders):
    models = {row["model"]: row for row in client.models()}
    assert re.fullmatch(
        rf"{folders['embedder']}@sha256:\w{{64}}", models["public.embedder"]["source"]
    )
    assert models["public.animals"]["classes"] == ["cat", "dog", "cat (2)"]
    assert models["public.reranker"]["task"] == "cross-encoder"
    assert [row["feature"] for row in client.features("reranker")] == ["query", "document"]
    assert client.history("eye") == client.trials("eye") == client.devices_used("eye") == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("predict('embedder', 'notes', 'o')", "use embed"),
        ("embed('sentiment', 'notes', 'o')", '"task": "embedding"'),
        ("embed('eye', 'notes', 'o')", "takes pictures as bytea"),
        ("embed('embedder', 'pg_roles', 'o')", 'choose one with the option "column"'),
        ("""embed('embedder', 'notes', 'o', NULL, '{"column": "id"}')""", "has the type integer"),
        ("""embed('embedder', 'notes', 'o', NULL, '{"layer": "x"}')""", "is for Keras models"),
        ("""embed('embedder', 'notes', 'o', NULL, '{"prompt": "qery"}')""", 'mean "query"'),
        ("""embed('eye', 'snaps', 'o', NULL, '{"chunks": true}')""", "reads one text"),
        ("""embed('embedder', 'notes', 'o', NULL, '{"chunks": {"tokens": 49}}')""", "at most 48"),
        ("""embed('embedder', 'notes', 'o', NULL, '{"chunks": {"overlap": 44}}')""", "room for 44"),
        ("predict('reranker', 'notes', 'o')", "has no query"),
        ("evaluate('embedder', 'notes')", "gives embeddings"),
        ("feature_importance('sentiment', 'notes')", "no features to compare"),
        ("export_model('embedder')", "is a pretrained one"),
        ("export_onnx('embedder')", "is a pretrained one"),
        ("""fit('sentiment', 'notes', 'label', options := '{"warm_start": true}')""", "pretrained"),
        ("""fit('o', 'notes', 'label', 'id', options := '{"initial_weights": "eye"}')""", "pretr"),
        ("embed_text('sentiment', 'tea')", "does not embed texts"),
        ("embed_text('embedder', 'tea', 'qery')", 'mean "query"'),
        ("predict_class('embedder', 'tea')", "use embed_text"),
        ("predict_class('reranker', 'tea')", "use predict_value"),
        ("predict_value('reranker', 'tea')", 'no column "query"'),
        ("""predict_class('sentiment', '{"a": "x", "b": "y"}'::json)""", "several columns"),
        ("""predict_class('sentiment', '{"text": 5}'::json)""", "takes text"),
    ],
)
def test_a_call_that_does_not_suit_the_model_says_why(db, client, call, cause):
    with pytest.raises(psycopg.Error, match=cause):
        db.run(f"SELECT madgpu.{call}")
    assert not db.exists("o")


def test_a_failed_import_leaves_the_earlier_model(db, client, folders, tmp_path):
    headless = tiny_models.text_model(tmp_path / "headless")
    config = json.loads((headless / "config.json").read_text())
    config["architectures"] = ["BertForSequenceClassification"]
    (headless / "config.json").write_text(json.dumps(config))
    before = db.state("sentiment")
    with pytest.raises(madgpu.MadgpuError, match="lack 2 of its weights, such as classifier"):
        client.import_pretrained("sentiment", headless, replace=True)
    with pytest.raises(madgpu.MadgpuError, match="already exists"):
        client.import_pretrained("sentiment", folders["eye"])
    assert db.state("sentiment") == before


def test_the_command_imports_sharded_weights_under_any_name(db, dsn, client, folders, tmp_path):
    folder, name = shutil.copytree(folders["eye"], tmp_path / "shards"), '"50% of; it"'
    (folder / "model.safetensors").unlink()
    network = tiny_models.libraries()[1].AutoModel.from_pretrained(folders["eye"])
    network.save_pretrained(folder, max_shard_size="8KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert not main(["import-pretrained", name, str(folder), "--dsn", dsn, "-o", "tag=v1"])
    assert answers(db, "embed", name, "snaps") == answers(db, "embed", "eye", "snaps")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "the author's own code"),
        ("modules.json", [{"path": "", "type": "collections.Counter"}], "is not allowed"),
        ("../outside.json", {}, "inside its folder"),
        ("pytorch_model.bin", {}, "inside its folder"),
    ],
)
def test_a_table_written_by_hand_is_checked_again(db, client, folders, table, name, change, cause):
    info = db.value("SELECT info FROM embedder WHERE piece = 0")
    files = {n: (folders["embedder"] / n).read_bytes() for n in info["pretrained"]["files"]}
    if isinstance(change, dict):
        change = {**json.loads(files.get(name, "{}")), **change}
    files = dict(sorted({**files, name: json.dumps(change).encode()}.items()))
    state = b"".join(files.values())
    info["pretrained"]["files"] = {name: len(content) for name, content in files.items()}
    info.update(pieces=1, checksum=zlib.crc32(state))
    table("by_hand", "(LIKE embedder)")
    rows = "(3, 0, 'r', %s, NULL), (3, 1, 'r', NULL, %s)"
    db.run(f"INSERT INTO by_hand VALUES {rows}", json.dumps(info), state)
    with pytest.raises(psycopg.Error, match=cause):
        answers(db, "embed", "by_hand", "notes")


def test_embed_text_works_anywhere_in_a_query_for_those_who_may_read_the_model(
    db, client, folders, new_role
):
    expected = tiny_models.vectors(folders["embedder"], TEXTS, "query: ")
    for optimizer in ("on", "off") if db.greenplum else ():
        db.run(f"SET optimizer = {optimizer}")
        assert db.value("SELECT count(madgpu.embed_text('embedder', 'tea')) FROM notes") == 44
        db.run("RESET optimizer")
    found = db.column("SELECT madgpu.embed_text('embedder', body) FROM notes ORDER BY id")
    assert found[-1] is None and np.allclose(found[:-1], expected, atol=1e-5)
    assert db.said("longer than the model takes")
    stored = answers(db, "embed", "embedder", "notes")[0]
    assert client.embed_text("embedder", TEXTS[0], "document") == pytest.approx(stored, abs=1e-5)
    assert client.predict_vector("embedder", TEXTS[0]) == pytest.approx(stored, abs=1e-5)
    json_like = '{"text": "tea"}'
    literal = tiny_models.vectors(folders["embedder"], [json_like])[0]
    assert client.embed_text("embedder", json_like, None) == pytest.approx(literal, abs=1e-5)
    other = new_role()
    assert other.value("SELECT madgpu.embed_text('embedder', %s)", TEXTS[0]) == found[0]
    db.run(f"REVOKE SELECT ON embedder FROM {other.role}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        other.run("SELECT madgpu.embed_text('embedder', 'tea')")


@pytest.mark.long
def test_the_row_functions_agree_with_predict(db, client):
    expected = answers(db, "predict", "sentiment", "notes", "probabilities[2]")
    for row in (
        "n",
        "body",
        "body::varchar",
        "to_json(n)",
        "json_build_object('text', body)::text",
    ):
        call = f"madgpu.predict_probability('sentiment', {row}, 'Good')"
        found = db.column(f"SELECT {call} FROM notes n ORDER BY id")
        assert found == pytest.approx(expected, abs=1e-5), row
    expected = answers(db, "predict", "animals", "snaps", "prediction")
    for row in ("s", "file"):
        call = f"madgpu.predict_class('animals', {row})"
        assert db.column(f"SELECT {call} FROM snaps s ORDER BY id") == expected
    for text in ("{}", '{"a": "x", "b": "y"}', "{tea", '"tea"'):
        both = (
            "madgpu.predict_vector('sentiment', t), madgpu.predict_vector('sentiment', to_json(t))"
        )
        plain, quoted = db.run(f"SELECT {both} FROM (SELECT %s::text) AS s(t)", text).fetchone()
        assert plain == quoted
    (first,) = client.predict("sentiment", {"text": TEXTS[:1]})
    assert client.predict_class("sentiment", TEXTS[0]) == first["prediction"]


@pytest.mark.long
def test_a_dump_restores_the_model_and_its_refresh_goes_on(db, client, programs, scratch_database):
    client.embed("embedder", "notes", "dumped", key="id")
    tables = ["-t", "embedder", "-t", "notes", "-t", "dumped"]
    dump = subprocess.check_output([programs / "pg_dump", "-d", db.dsn, *tables])
    with scratch_database() as dsn, Database(dsn) as other:
        other.run("CREATE EXTENSION madgpu")
        psql = [programs / "psql", "-qd", dsn, "-v", "ON_ERROR_STOP=1"]
        subprocess.run(psql, input=dump, check=True)
        other.run("UPDATE notes SET body = 'tea' WHERE id = 0")
        assert other.call("embed", "embedder", "notes", "dumped", None, {"key": "id"}) == [
            {"embed": 1}
        ]


def run_the_manual(db, tmp_path, *left_out):
    """Runs the page's SQL blocks that have none of these texts, and gives the search's rows."""
    db.run("CREATE TABLE reviews (id int, review text, score text)")
    scores = ["great" if "good" in text else "other" for text in TEXTS[:40]]
    insert(db, "reviews", [(n, TEXTS[n % 40], scores[n % 40]) for n in range(200)])
    printed = {
        each.code: run_example(each, db.dsn, db.connection, tmp_path)
        for each in examples(paths.DOCS / "pretrained.md")
        if each.language == "sql" and not any(part in each.code for part in ("submit", *left_out))
    }
    assert db.value("SELECT count(*) FROM review_vectors") == 200
    (search,) = [code for code in printed if "'reranker'" in code]
    return db.rows(search[search.index("WITH") :])


def check_the_search(found, folders):
    question = re.search(
        r"embed_text\('minilm', '(.*?)'", (paths.DOCS / "pretrained.md").read_text()
    )
    pairs = [(question[1], row["review"]) for row in found]
    expected = tiny_models.pair_scores(folders["reranker"], pairs)
    assert len(found) == 5 and np.allclose([row["relevance"] for row in found], expected, atol=1e-5)
    asked = tiny_models.vectors(folders["embedder"], [question[1]], "query: ")
    similar = cosines(tiny_models.vectors(folders["embedder"], TEXTS[:40], "passage: "), asked)
    nearest = {TEXTS[n] for n in np.argsort(-similar)[:4]}
    assert {row["review"] for row in found} <= nearest


@pytest.fixture
def manual(db, client):
    db.run("CREATE TABLE minilm (LIKE embedder); INSERT INTO minilm TABLE embedder")
    yield
    db.run("DROP TABLE IF EXISTS minilm, reviews, review_vectors, liked, review_chunks CASCADE")


@pytest.mark.long
def test_the_manual_searches_with_arrays(db, manual, folders, tmp_path):
    check_the_search(run_the_manual(db, tmp_path, *OF_PGVECTOR, "'liked'"), folders)


def test_the_manual_searches_with_pgvector(db, request, tmp_path):
    if not db.rows("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("needs a server with pgvector: run make pgvector")
    request.getfixturevalue("manual")
    db.run("CREATE SCHEMA IF NOT EXISTS apart; CREATE EXTENSION IF NOT EXISTS vector SCHEMA apart")
    request.addfinalizer(lambda: db.run("RESET search_path; RESET enable_seqscan"))
    db.run("SET search_path = public, apart; SET enable_seqscan = off")
    check_the_search(
        run_the_manual(db, tmp_path, "dot(", "'liked'"), request.getfixturevalue("folders")
    )
    nearest = "ORDER BY embedding <=> madgpu.embed_text('minilm', 'tea')::vector LIMIT 1"
    assert "Index Scan" in str(db.column(f"EXPLAIN SELECT id FROM review_vectors {nearest}"))


@pytest.mark.long
def test_the_manual_trains_on_the_vectors_and_submits_a_refresh(db, manual, runner, tmp_path):
    run_the_manual(db, tmp_path, *OF_PGVECTOR)
    assert db.value("SELECT features FROM madgpu.models WHERE model ~ 'liked'") == ["embedding"]
    db.run("UPDATE reviews SET review = 'tea' WHERE id < 3")
    page = examples(paths.DOCS / "pretrained.md")
    (statement,) = re.findall(r"submit\(\$\$(.*?)\$\$", "".join(e.code for e in page), re.DOTALL)
    submitted = Submitted(db, statement)
    submitted.wait()
    assert (submitted["state"], submitted["result"]) == ("done", [{"embed": 3}])
