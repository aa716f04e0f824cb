//! Pretrained models, from huggingface.co or from a folder.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// The folder with `config.json`, `model.safetensors` and the `extra` files of a model such as `openai/whisper-tiny`.
///
/// It is `whisper-tiny` in the folder that `PEERS_MODELS` names, or else in `target`. Missing files
/// come by curl, because a hub client would double the time that this package takes to build.
pub fn model_folder(model: &str, extra: &[&str]) -> Result<PathBuf, String> {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("target");
    let models = env::var_os("PEERS_MODELS").map_or_else(default, PathBuf::from);
    let folder = models.join(model.rsplit('/').next().unwrap_or(model));
    for name in ["config.json", "model.safetensors"].iter().chain(extra) {
        if folder.join(name).exists() {
            continue;
        }
        let partial = folder.join("partial");
        let url = format!("https://huggingface.co/{model}/resolve/main/{name}");
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--silent", "--show-error", "--location", "--create-dirs", &url]);
        let status = curl.arg("--output").arg(&partial).status();
        if !status.map_err(|error| format!("curl: {error}"))?.success() {
            return Err(format!("could not download {url}; put it in {}", folder.display()));
        }
        fs::rename(partial, folder.join(name)).map_err(|error| error.to_string())?;
    }
    Ok(folder)
}
