//! The names of GPU models. A *partial* GPU is a MIG instance or a time-sliced replica, and its name says so:
//! `a100-1g.5gb`, `t4-shared4`.

/// The model that a job names in order to take partial GPUs as well as whole ones.
pub const ANY: &str = "any";
const SHARED: &str = "-shared";

/// Shortens a product name: `NVIDIA A100-SXM4-80GB` becomes `a100`, and `NVIDIA GeForce RTX 4090` becomes `rtx4090`.
pub fn short_name(product: &str) -> String {
    let product = product.to_lowercase();
    let words = product.split([' ', '-']).filter(|word| !["nvidia", "tesla", "geforce", "quadro"].contains(word));
    let mut name = String::new();
    for word in words.clone() {
        name += word;
        if word.contains(|c: char| c.is_ascii_digit()) {
            break;
        }
    }
    match words.skip_while(|&word| word != "mig").nth(1) {
        Some(profile) => format!("{name}-{profile}"),
        None => name,
    }
}

/// Returns the name of one of a GPU's time-sliced replicas.
pub fn replica_name(model: &str, replicas: u32) -> String {
    format!("{model}{SHARED}{replicas}")
}

/// Splits a name into the GPU's own, the MIG profile and the number of replicas.
fn parts(model: &str) -> (&str, Option<&str>, Option<u32>) {
    if !model.contains('-') {
        return (model, None, None);
    }
    let shared = model.rsplit_once(SHARED).and_then(|(rest, replicas)| Some((rest, replicas.parse().ok()?)));
    let rest = shared.map_or(model, |(rest, _)| rest);
    let instance = rest.rsplit_once('-').filter(|(_, profile)| compute_slices(profile).is_some());
    (instance.map_or(rest, |(gpu, _)| gpu), instance.map(|(_, profile)| profile), shared.map(|(_, replicas)| replicas))
}

/// Reads the first number of a profile such as `3g.20gb` or `1c.3g.20gb`.
fn compute_slices(profile: &str) -> Option<u8> {
    profile.split_once('.')?.0.strip_suffix(['g', 'c'])?.parse().ok()
}

pub fn is_partial(model: &str) -> bool {
    !matches!(parts(model), (_, None, None))
}

/// Returns how much of a whole GPU one device of this model counts for, in limits and bills.
pub fn fraction(model: &str) -> f64 {
    let (gpu, profile, replicas) = parts(model);
    let slices_in_all = if gpu == "a30" || gpu.starts_with("rtx") { 4.0 } else { 7.0 };
    let of_gpu = profile.and_then(compute_slices).map_or(1.0, |slices| f64::from(slices) / slices_in_all);
    of_gpu.min(1.0) / f64::from(replicas.unwrap_or(1).max(1))
}

/// Whether a job that names the `wanted` models takes a device. With none named it takes any whole GPU.
pub fn accepts(wanted: &[String], model: &str) -> bool {
    if wanted.is_empty() {
        return !is_partial(model);
    }
    let short_form = match parts(model) {
        (_, profile, None) => profile,
        _ => Some(model.trim_end_matches(|c: char| c.is_ascii_digit())),
    };
    wanted.iter().any(|name| name == model || name == ANY || Some(name.as_str()) == short_form)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_get_the_names_that_people_use() {
        let products = [
            "NVIDIA A100-SXM4-80GB",
            "NVIDIA H100 80GB HBM3",
            "Tesla T4",
            "NVIDIA GeForce RTX 4090",
            "NVIDIA RTX A6000",
            "NVIDIA-A10G",
            "nvidia-tesla-v100",
        ];
        assert_eq!(products.map(short_name), ["a100", "h100", "t4", "rtx4090", "rtxa6000", "a10g", "v100"]);
        for product in ["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb-SHARED"] {
            assert_eq!(short_name(product), "a100-1g.5gb");
        }
    }

    #[test]
    fn a_partial_gpu_is_taken_only_by_name_and_counts_for_its_part() {
        let table = [
            ("a100", "|a100|any", 1.0),
            ("a100-80gb", "|any", 1.0),
            ("a100-1g.5gb", "any|1g.5gb|a100-1g.5gb", 1.0 / 7.0),
            ("a30-2g.12gb", "any", 0.5),
            ("a100-shared4", "any|a100-shared", 0.25),
            ("a100-1g.5gb-shared2", "any", 1.0 / 14.0),
        ];
        for (model, takers, part) in table {
            let takes = |name: &&str| accepts(&name.split_terminator(',').map(Into::into).collect::<Vec<_>>(), model);
            let names = ["", "a100", "any", "1g.5gb", "a100-1g.5gb", "a100-shared"];
            assert_eq!(
                (names.into_iter().filter(takes).collect::<Vec<_>>().join("|"), fraction(model)),
                (takers.into(), part)
            );
        }
    }
}
