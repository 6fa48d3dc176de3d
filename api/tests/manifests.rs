//! The manifest reader. The seed is fixed.

use embank_api::manifest;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

const SECRET: &str = "apiVersion: v1\nkind: Secret\nmetadata: {name: keys}\ndata: {a: Yg==}\n";
/// One field a line.
const FULL: &str = "\
apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: t
  namespace: models
spec:
  dimension: 4
  shards: 2
  initializer:
    low: -1
    seed: 7
  optimizer:
    type: adagrad
    learningRate: 1e-3
  caches:
    memory:
      size: 1536Mi
  checkpoints:
    schedule: '*/30 * * * *'
    objectStore:
      url: s3://models/embank
  storage:
    storageClassName: fast
";

/// As `kubectl get -o yaml` prints several objects.
fn list(documents: &[&str]) -> String {
    let items = documents.iter().map(|document| format!("- {}\n", document.trim_end().replace('\n', "\n  ")));
    format!(
        "apiVersion: v1\nitems:\n{}kind: List\nmetadata:\n  resourceVersion: ''\n",
        String::from_iter(items)
    )
}

/// `document` in a file, in any mix of the ways that people and tools save one.
fn save(mut document: String, [applied, comments, listed, others, crlf, bom]: [bool; 6]) -> String {
    if applied {
        let added =
            "metadata:\n  uid: 1-2\n  generation: 3\n  annotations:\n    last: |\n      {\"a\": [1]}\n";
        document = document.replace("metadata:\n", added) + "status:\n  conditions: [{type: Ready}]\n";
    }
    if comments {
        document = document.replace('\n', "  # é: [\n\n");
    }
    if listed {
        document = list(&[SECRET, &document, "apiVersion: embank.dev/v1alpha1\nkind: EmbeddingCheckpoint"]);
    }
    let bom = if bom { "\u{feff}" } else { "" };
    if others {
        document = format!("# Source: chart\n---\n{SECRET}---\n{bom}{document}...\n---\n# nothing\n");
    }
    bom.to_owned() + &document.replace('\n', if crlf { "\r\n" } else { "\n" })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_manifest_reads_the_same_however_it_is_saved(habits: [bool; 6]) {
        prop_assert_eq!(manifest::parse(&save(FULL.into(), habits))?, manifest::parse(FULL)?);
    }

    #[test]
    fn a_typo_names_its_field_and_line(line: Index, habits: [bool; 6]) {
        let field = line.get(&Vec::from_iter(FULL.lines())).trim().split(':').next().unwrap();
        let typo = format!("{field}x");
        let file = save(FULL.replacen(&format!("{field}:"), &format!("{typo}:"), 1), habits);
        let line = file.lines().position(|line| line.contains(&typo)).unwrap() + 1;
        let error = manifest::parse(&file).unwrap_err().message;
        prop_assert!(error.contains(&format!("unknown field `{typo}`")) && error.contains(&format!("line {line} ")), "{}", error);
    }

    #[test]
    fn a_damaged_manifest_is_refused_or_valid(habits: [bool; 6], at: Index, new in "[-:#&*!|>%@\\[\\]{}'\"\\n\\t .0-9a]{0,3}") {
        let mut file = Vec::from_iter(save(FULL.into(), habits).chars().map(String::from));
        *at.get_mut(&mut file) = new;
        match manifest::parse(&file.concat()) {
            Ok(tables) => prop_assert!(tables.len() == 1 && tables[0].spec.validate().is_ok()),
            Err(error) => prop_assert_eq!(error.code.http_status(), 400),
        }
    }
}

#[test]
fn a_wrong_kind_or_version_is_named() {
    for (right, wrong, line) in [("Table", "Tabel", 2), ("v1alpha1", "v1", 1), ("embank.dev", "embank.io", 1)]
    {
        let error = manifest::parse(&FULL.replace(right, wrong)).unwrap_err().message;
        assert!(error.contains(wrong) && error.contains(&format!("line {line} ")), "{error}");
    }
}

fn table(spec: &str) -> String {
    format!(
        "apiVersion: embank.dev/v1alpha1\nkind: EmbeddingTable\nmetadata:\n  name: t\nspec:\n  dimension: 4\n{spec}"
    )
}

#[test]
fn a_mistake_is_named() {
    for (spec, message) in [
        ("  optimizer: {learnngRate: 1}", "spec.optimizer: unknown field `learnngRate`"),
        ("  shard: 2", "line 7"),
        ("  shards: 0", "spec.shards is 0"),
        ("  caches: {memory: {size: 1GB}}", "\"1GB\" is not a size"),
        ("  caches: {gpu: {size: 1Gi, rows: 5}}", "size or rows, not both"),
        ("  initializer: {low: 1, high: 0}", "low (1) is above high (0)"),
        ("  initializer: {high: .inf}", "finite"),
        ("  checkpoints: {schedule: '0 0 3 * * *'}", "five cron fields"),
        ("  checkpoints: {schedule: '0 0 30 2 *'}", "no day that exists"),
        ("  checkpoints: {timeZone: Mars/Olympus}", "Mars/Olympus"),
        ("  checkpoints: {objectStore: {url: 's3://b', endpoint: 'http://127.0.0.1'}}", "allowHttp"),
        ("  restoreFrom: {table: ../t, objectStore: {url: 'file:///b'}}", "spec.restoreFrom: table"),
        ("  caches: {memory: {size: 1Gi}", "line"),
    ] {
        let error = manifest::parse(&table(spec)).unwrap_err().message;
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_schedule_follows_its_time_zone() {
    let spec = manifest::parse(&table("  checkpoints: {schedule: '0 3 * * *', timeZone: Europe/Paris}"))
        .unwrap()
        .remove(0)
        .spec;
    let schedule = spec.checkpoints.parse_schedule().unwrap().unwrap();
    let next = |time: &str| schedule.next_after(time.parse().unwrap()).unwrap().to_string();
    assert_eq!(next("2027-01-01T02:00:00.5Z"), "2027-01-02T02:00:00Z");
    assert_eq!(next("2027-07-01T00:59:59Z"), "2027-07-01T01:00:00Z");
}

#[test]
fn a_null_name_and_endless_nesting_are_refused() {
    let error = |text: String| manifest::parse(&text).unwrap_err().message;
    assert!(error(FULL.replace("name: t", "name: null")).starts_with("metadata.name is \"\""));
    assert_eq!(error(table("status: ") + &"[".repeat(1 << 20)), "brackets nest over 128 deep at line 7");
}
