fn main() {
    // Cargo does not otherwise notice a new file in a folder that is included whole.
    println!("cargo::rerun-if-changed=dashboard/src");
}
