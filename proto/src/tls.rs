//! A cluster's TLS certificates. Every process presents the same certificate, and trusts only the CA that signed it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{self, Path};
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

/// A peer's certificate is verified against this name instead of its address, which differs between pods.
const PEER_NAME: &str = "cupel";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

// The file names are the keys of a Kubernetes TLS secret.
const CA_CERTIFICATE_FILE: &str = "ca.crt";
const CERTIFICATE_FILE: &str = "tls.crt";
const PRIVATE_KEY_FILE: &str = "tls.key";

const PRIVATE_DIRECTORY_MODE: u32 = 0o700;
const PRIVATE_FILE_MODE: u32 = 0o600;

#[derive(Clone)]
pub struct Tls {
    ca_certificate: Certificate,
    identity: Identity,
}

impl Tls {
    /// Reads the certificates in `directory`. If `directory` is missing or empty, generates them first.
    pub fn load_or_create(directory: &Path) -> io::Result<Self> {
        // If several processes start at once, one creates the directory, and the others use its files.
        if is_missing_or_empty(directory)
            && let Err(error) = create_certificate_directory(directory)
            && is_missing_or_empty(directory)
        {
            return Err(error);
        }
        let read_file = |name: &str| {
            fs::read(directory.join(name)).map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
        };
        Ok(Self {
            ca_certificate: Certificate::from_pem(read_file(CA_CERTIFICATE_FILE)?),
            identity: Identity::from_pem(read_file(CERTIFICATE_FILE)?, read_file(PRIVATE_KEY_FILE)?),
        })
    }

    pub(crate) fn build_client_config(&self) -> ClientTlsConfig {
        ClientTlsConfig::new()
            .ca_certificate(self.ca_certificate.clone())
            .identity(self.identity.clone())
            .domain_name(PEER_NAME)
            .timeout(HANDSHAKE_TIMEOUT)
    }

    pub(crate) fn build_server_config(&self) -> ServerTlsConfig {
        ServerTlsConfig::new()
            .identity(self.identity.clone())
            .client_ca_root(self.ca_certificate.clone())
            .timeout(HANDSHAKE_TIMEOUT)
    }
}

fn is_missing_or_empty(directory: &Path) -> bool {
    fs::read_dir(directory).map_or(true, |mut entries| entries.next().is_none())
}

/// Writes new certificates to a temporary directory, and renames it atomically to `directory`.
fn create_certificate_directory(directory: &Path) -> io::Result<()> {
    let directory = path::absolute(directory)?;
    let parent = directory.parent().unwrap_or(&directory);
    fs::create_dir_all(parent)?;
    let permissions = Permissions::from_mode(PRIVATE_DIRECTORY_MODE);
    let temp_directory = tempfile::Builder::new().permissions(permissions).tempdir_in(parent)?;
    for (name, pem) in generate_pem_files().map_err(io::Error::other)? {
        let path = temp_directory.path().join(name);
        let mut file = File::options().write(true).create_new(true).mode(PRIVATE_FILE_MODE).open(path)?;
        file.write_all(pem.as_bytes())?;
        file.sync_data()?;
    }
    fs::rename(temp_directory.path(), directory)
}

/// Returns each file's name and content. The CA's private key is discarded, so it can sign no other certificate.
fn generate_pem_files() -> Result<[(&'static str, String); 3], rcgen::Error> {
    let mut ca_parameters = CertificateParams::default();
    ca_parameters.distinguished_name.push(DnType::CommonName, "Cupel cluster authority");
    ca_parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let issuer = CertifiedIssuer::self_signed(ca_parameters, KeyPair::generate()?)?;
    let key_pair = KeyPair::generate()?;
    let certificate = CertificateParams::new([PEER_NAME.to_owned()])?.signed_by(&key_pair, &issuer)?;
    Ok([
        (CA_CERTIFICATE_FILE, issuer.pem()),
        (CERTIFICATE_FILE, certificate.pem()),
        (PRIVATE_KEY_FILE, key_pair.serialize_pem()),
    ])
}
