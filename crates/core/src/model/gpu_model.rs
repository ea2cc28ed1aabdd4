//! The names of GPU models.

/// Shortens a product name: `NVIDIA A100-SXM4-80GB` becomes `a100`, and `NVIDIA GeForce RTX 4090` becomes `rtx4090`.
pub fn short_name(product: &str) -> String {
    let product = product.to_lowercase();
    let words = product.split([' ', '-']).filter(|word| !["nvidia", "tesla", "geforce", "quadro"].contains(word));
    let mut name = String::new();
    for word in words {
        name += word;
        if word.contains(|c: char| c.is_ascii_digit()) {
            break;
        }
    }
    name
}

#[cfg(test)]
mod tests {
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
        assert_eq!(products.map(super::short_name), ["a100", "h100", "t4", "rtx4090", "rtxa6000", "a10g", "v100"]);
    }
}
