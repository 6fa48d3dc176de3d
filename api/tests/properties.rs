//! Properties of the id hash and the codecs. The seed is fixed.

use embank_api::checkpoint::{self, Checkpoint, CheckpointId};
use embank_api::key::{Key, shard_range};
use embank_api::request::{Bags, Pooling, Update, Write, WriteKind};
use embank_api::spec::{ByteSize, Period};
use embank_api::split::Distinct;
use embank_api::wire::{Message, json, tensors};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn updates() -> impl Strategy<Value = Write<'static>> {
    let finite = || prop::num::f32::NORMAL | prop::num::f32::SUBNORMAL | prop::num::f32::ZERO;
    let rate = prop::option::of(prop::num::f32::NORMAL | prop::num::f32::POSITIVE);
    (vec((any::<i64>(), finite()), 0..20), [finite(), finite()], rate, any::<Option<u64>>()).prop_map(
        |(terms, gradient, learning_rate, step)| {
            let (ids, weights): (Vec<_>, Vec<_>) = terms.into_iter().unzip();
            let bags =
                Some(Bags { offsets: vec![0].into(), pooling: Pooling::Mean, weights: Some(weights.into()) });
            Write::Update(Update {
                ids: ids.into(),
                gradients: gradient.to_vec().into(),
                bags,
                learning_rate,
                step,
            })
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_key_gives_its_id_back(id: i64) {
        prop_assert_eq!(Key::of(id).id(), id);
    }

    #[test]
    fn shards_tile_the_keys(shards in 1..=1024_u32) {
        let mut next = 0_u64;
        for shard in 0..shards {
            let range = shard_range(shard, shards);
            prop_assert_eq!((range.start().0, range.start().shard(shards), range.end().shard(shards)), (next, shard, shard));
            next = range.end().0.wrapping_add(1);
        }
        prop_assert_eq!(next, 0);
    }

    #[test]
    fn distinct_ids_rebuild_their_batch(batch in vec(-9..9_i64, 0..50)) {
        let Distinct { ids, index_of } = Distinct::of(&batch);
        prop_assert_eq!(ids.len(), std::collections::HashSet::<&i64>::from_iter(&batch).len());
        prop_assert_eq!(Vec::from_iter(index_of.iter().map(|&index| ids[index as usize])), batch);
    }

    #[test]
    fn safetensors_round_trips_at_any_alignment(write in updates(), shift in 0..8_usize) {
        let body = [vec![0; shift], tensors::encode(&Message::of_write(&write, 2), 2).to_vec()].concat();
        prop_assert_eq!(tensors::decode(&body[shift..])?.into_write(WriteKind::Update, 2)?, write);
    }

    #[test]
    fn a_damaged_body_is_refused_or_well_formed(write in updates(), at: prop::sample::Index, byte: u8) {
        let mut body = tensors::encode(&Message::of_write(&write, 2), 2).to_vec();
        *at.get_mut(&mut body) = byte;
        let decoded = tensors::decode(&body).and_then(|message| message.into_write(WriteKind::Update, 2));
        match decoded.and_then(|write| write.validate(2).map(|()| write)) {
            Ok(decoded) => prop_assert_eq!(decoded.ids().len(), write.ids().len()),
            Err(error) => prop_assert_eq!(error.code.http_status(), 400),
        }
    }

    #[test]
    fn a_header_is_found_however_the_body_is_cut(chunk_bytes in 1..200_usize) {
        let (expected, numbers) = (tensors::values_header(3, 2), [7; 24]);
        let (body, mut header) = ([&expected[..], &numbers].concat(), Vec::new());
        let rest = Vec::from_iter(body.chunks(chunk_bytes).flat_map(|chunk| tensors::take_header(&mut header, chunk).to_vec()));
        prop_assert_eq!((header, rest), (expected, numbers.to_vec()));
    }

    #[test]
    fn json_keeps_every_bit_of_a_row(bits in vec(any::<u32>(), 0..30)) {
        let values = Vec::from_iter(bits.into_iter().map(f32::from_bits).filter(|value| value.is_finite()));
        let decoded = json::decode(&json::encode_values(&values, 1)?)?.values.unwrap();
        prop_assert_eq!(bytemuck::cast_slice::<_, u32>(&decoded.numbers), bytemuck::cast_slice::<_, u32>(&values));
    }

    #[test]
    fn a_size_means_what_it_says(whole in 0..2000_u64, half: bool, power in 1..=4_u32, binary: bool, junk in "[Bb _x]{1,2}") {
        let (base, units) = if binary { (1024_u64, ["Ki", "Mi", "Gi", "Ti"]) } else { (1000, ["k", "M", "G", "T"]) };
        let text = format!("{whole}{}{}", if half { ".5" } else { "" }, units[power as usize - 1]);
        prop_assert_eq!(text.parse(), Ok(ByteSize((2 * whole + u64::from(half)) * base.pow(power) / 2)));
        for wrong in [text.clone() + &junk, junk + &text, format!("-1{text}"), format!("99999999999999{text}")] {
            prop_assert!(wrong.parse::<ByteSize>().is_err(), "{}", wrong);
        }
    }

    #[test]
    fn a_checkpoint_is_selected_only_by_its_own_step_or_name(step in 0..12_u64, wanted in "(step=|step|n)?-?[0-9]{0,2}x?") {
        let all = [Checkpoint::pending(jiff::Timestamp::UNIX_EPOCH, Some("n1".into()), Some(step))];
        let is_its_step = [format!("step={step}"), format!("step={step:02}")].contains(&wanted);
        prop_assert_eq!(checkpoint::select(&all, &wanted).is_ok(), wanted == "n1" || is_its_step);
        let by_step = format!("step={step}");
        prop_assert!(checkpoint::select(&all, &by_step).is_ok());
    }

    #[test]
    fn a_period_means_what_it_says(number in 0..20_000_u32, unit in 0..4_usize, junk in "[-+ .dS]{1,2}") {
        let (suffix, seconds) = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)][unit];
        let (text, period) = (format!("{number}{suffix}"), Period { seconds: number * seconds });
        prop_assert_eq!(text.parse().ok(), (1..=9999 * 86_400).contains(&period.seconds).then_some(period));
        prop_assert_eq!(period.to_string().parse::<Period>().ok(), text.parse().ok());
        for wrong in [text.clone() + &junk, junk + &text, number.to_string(), format!("9999999999{text}")] {
            prop_assert!(wrong.parse::<Period>().is_err(), "{}", wrong);
        }
    }

    #[test]
    fn only_a_time_passes_for_a_checkpoint_id(times in [0..1_i64 << 45, 0..1_i64 << 45], at in 0..19_usize, junk in "[^0-9-]") {
        let [first, second] = times.map(|time| CheckpointId::at(jiff::Timestamp::from_millisecond(time).unwrap()));
        prop_assert_eq!(first.cmp(&second), times[0].cmp(&times[1]));
        prop_assert_eq!(CheckpointId::try_from(first.to_string()), Ok(first.clone()));
        let (head, tail) = first.as_str().split_at(at);
        for wrong in [format!("{head}{junk}{}", &tail[1..]), format!("{head}0{tail}"), head.into()] {
            prop_assert!(CheckpointId::try_from(wrong).is_err());
        }
    }

    #[test]
    fn a_size_reads_back(bytes in 0..1_u64 << 12, shift in 0..40) {
        let size = ByteSize(bytes << shift);
        prop_assert_eq!(size.to_string().parse(), Ok(size));
    }
}

#[test]
fn keys_never_change() {
    assert_eq!([0, 1, -1].map(|id| Key::of(id).0), [0, 0x5692_161d_100b_05e5, 0xb4d0_55fc_f2cb_bd7b]);
}
