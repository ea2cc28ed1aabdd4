fn main() {
    // In a container the binary runs with libraries of its own, which must win over the image's and over
    // LD_LIBRARY_PATH. Only the old kind of path does.
    println!("cargo::rustc-link-arg-bins=-Wl,--disable-new-dtags,-rpath,/allot/lib");
}
