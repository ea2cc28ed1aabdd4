//! Delivers the stored messages. Each destination gets its own in order, and one that is slow holds up no other.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_api::notify::{Destination, Smtp};
use allot_core::Span;
use allot_executor::{cautious_now, now};
use anyhow::{Context, Error, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lettre::message::header::ContentType;
use lettre::transport::smtp::authentication::Credentials;
use lettre::{AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use reqwest::{StatusCode, Url};

use crate::access::registry::Delivery;
use crate::access::secrets::hmac;
use crate::engine::Handle;

const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(900);
const GIVE_UP_AFTER: Span = Span::secs(86_400);

enum Undelivered {
    ForNow(Error),
    ForGood(Error),
}

fn signing_key(engine: &Handle, user: &str) -> Vec<u8> {
    hmac(engine.key.as_bytes(), &format!("webhooks of {user}"))
}

/// Returns the secret by which a user's receivers can tell that a webhook is of that user's job.
pub fn webhook_secret(engine: &Handle, user: &str) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(signing_key(engine, user)))
}

pub async fn keep_sending(mut engine: Handle) {
    let sender = engine.clone();
    let mut busy_destinations = BTreeSet::new();
    let mut tasks = FuturesUnordered::new();
    loop {
        let view = engine.views.borrow_and_update().clone();
        for (id, delivery) in &view.registry.deliveries {
            if busy_destinations.insert(delivery.to.clone()) {
                tasks.push(deliver(&sender, id.clone(), delivery.clone()));
            }
        }
        tokio::select! {
            Some(destination) = tasks.next() => {
                busy_destinations.remove(&destination);
            }
            changed = engine.views.changed() => if changed.is_err() {
                return;
            },
        }
    }
}

/// Returns the destination once the message has arrived or been given up, and that has been stored.
async fn deliver(engine: &Handle, id: String, delivery: Delivery) -> String {
    let mut pause = FIRST_PAUSE;
    let failure = loop {
        match try_once(engine, &id, &delivery).await {
            Ok(()) => break None,
            Err(Undelivered::ForNow(_)) if cautious_now() - delivery.created < GIVE_UP_AFTER => {
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            Err(Undelivered::ForNow(error) | Undelivered::ForGood(error)) => break Some(error),
        }
    };
    let complaint = failure.map(|error| format!("a notification of job {} was given up: {error:#}", delivery.job));
    if let Some(complaint) = &complaint {
        tracing::warn!("{complaint}");
    }
    loop {
        let (id, user, complaint) = (id.clone(), delivery.user.clone(), complaint.clone());
        let removed = engine.write(move |state| {
            state.put::<Delivery>(&id, None);
            if let Some(complaint) = complaint {
                state.audit(&user, complaint);
            }
            Ok(())
        });
        if removed.await.is_ok() {
            return delivery.to;
        }
        tokio::time::sleep(FIRST_PAUSE).await;
    }
}

async fn try_once(engine: &Handle, id: &str, delivery: &Delivery) -> Result<(), Undelivered> {
    // The administrator may have withdrawn the destination since the job was submitted.
    let view = engine.view();
    let allowed = Destination::parse(&delivery.to).and_then(|to| view.notify.check(&to).map(|()| to));
    match (allowed.map_err(|refusal| Undelivered::ForGood(refusal.into()))?, &view.notify.smtp) {
        (Destination::Webhook(url), _) => post(url, id, &delivery.body, &signing_key(engine, &delivery.user)).await,
        (Destination::Mail(address), Some(smtp)) => mail(smtp, &address, &delivery.text).await,
        (Destination::Mail(_), None) => unreachable!("mail is allowed only where there is an SMTP server"),
    }
}

/// The headers are those of Standard Webhooks.
async fn post(url: Url, id: &str, body: &str, key: &[u8]) -> Result<(), Undelivered> {
    let origin = url.origin().ascii_serialization();
    let seconds = now().0 / 1000;
    let signature = BASE64_STANDARD.encode(hmac(key, &format!("{id}.{seconds}.{body}")));
    let answer = async {
        // A redirect could lead to where the administrator has not allowed.
        let mut builder = reqwest::Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none());
        if url.scheme() == "http" {
            // A machine with no certificates must still be able to send these.
            builder = builder.tls_certs_only([]);
        }
        let request = builder.build()?.post(url).header("content-type", "application/json");
        let request = request.header("webhook-id", id).header("webhook-timestamp", seconds);
        request.header("webhook-signature", format!("v1,{signature}")).body(body.to_owned()).send().await
    };
    let unreachable =
        |error: reqwest::Error| Error::from(error.without_url()).context(format!("cannot reach {origin}"));
    match answer.await.map_err(|error| Undelivered::ForNow(unreachable(error)))?.status() {
        status if status.is_success() => Ok(()),
        status
            if status.is_server_error()
                || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status) =>
        {
            Err(Undelivered::ForNow(anyhow!("{origin} answered {status}")))
        }
        status => Err(Undelivered::ForGood(anyhow!("{origin} answered {status}"))),
    }
}

async fn mail(smtp: &Smtp, to: &str, text: &str) -> Result<(), Undelivered> {
    let message = || -> anyhow::Result<Message> {
        let subject: String = text.chars().filter(|c| !c.is_control()).take(200).collect();
        let message = Message::builder().from(smtp.from.parse()?).to(to.parse()?).subject(format!("[allot] {subject}"));
        Ok(message.header(ContentType::TEXT_PLAIN).body(format!("{text}.\n"))?)
    };
    let transport = || -> anyhow::Result<AsyncSmtpTransport<Tokio1Executor>> {
        let mut builder = AsyncSmtpTransport::<Tokio1Executor>::from_url(&smtp.url)?.timeout(Some(TIMEOUT));
        if let (Some(user), Some(file)) = (&smtp.user, &smtp.password_file) {
            let password = std::fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?;
            builder = builder.credentials(Credentials::new(user.clone(), password.trim_end().to_owned()));
        }
        Ok(builder.build())
    };
    let (message, transport) = (message().map_err(Undelivered::ForGood)?, transport().map_err(Undelivered::ForNow)?);
    match tokio::time::timeout(3 * TIMEOUT, transport.send(message)).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) if error.is_permanent() => Err(Undelivered::ForGood(error.into())),
        Ok(Err(error)) => Err(Undelivered::ForNow(error.into())),
        Err(_) => Err(Undelivered::ForNow(anyhow!("the SMTP server does not answer"))),
    }
}
