//! Errors that come after their call has returned.

use super::*;

wasm_bindgen_test::wasm_bindgen_test_configure!(run_in_browser);

/// An encoder that fails as a whole, and the tensor that it was to write.
fn invalid(device: &wgpu::Device, pool: &GpuPool) -> (Encoder, Temp) {
    let (increment, x, mut encoder) = (increment(device), pool.zeroed(4).unwrap(), pool.encoder());
    let y = chain(&mut encoder, &increment, &x, 1);
    encoder.compute_pass(&Default::default()).dispatch_workgroups(u32::MAX, 1, 1);
    (encoder, y)
}

fn names_the_dispatch<T: std::fmt::Debug>(outcome: Result<T, GpuError>) {
    assert!(
        matches!(&outcome, Err(GpuError::Rejected(message)) if message.contains("workgroup")),
        "{outcome:?}"
    );
}

#[async_test]
async fn a_read_back_gives_its_encoders_error_and_the_pool_goes_on() {
    let (device, _, pool) = pool_or_skip!();
    let earlier = pool.copied(&[7.0_f32; 4]).unwrap();
    assert!(is_all(&earlier, 7.0).await);
    let (encoder, y) = invalid(&device, &pool);
    names_the_dispatch(encoder.commit_and_read(&y).await);
    assert!(is_all(&earlier, 7.0).await);
    assert_eq!(pool.check().await, Ok(()));
}

#[async_test]
async fn an_error_of_a_commit_fails_read_backs_and_commits_until_it_is_checked() {
    let (device, _, pool) = pool_or_skip!();
    let sound = pool.zeroed(4).unwrap();
    let ((encoder, y), before) = (invalid(&device, &pool), sound.read_async());
    encoder.commit().unwrap();
    let y = y.keep().unwrap();
    let [first, second] = [y.read_async(), y.read_async()];
    names_the_dispatch(second.await);
    names_the_dispatch(first.await);
    assert_eq!(before.await.unwrap(), [0.0; 4]);
    names_the_dispatch(y.read_async().await);
    names_the_dispatch(pool.encoder().commit());
    names_the_dispatch(pool.check().await);
    assert!(pool.encoder().commit().is_ok() && is_all(&sound, 0.0).await);
}

#[async_test]
async fn the_error_of_an_abandoned_read_back_is_not_lost() {
    let (device, _, pool) = pool_or_skip!();
    let (encoder, y) = invalid(&device, &pool);
    drop(encoder.commit_and_read(&y));
    names_the_dispatch(pool.check().await);
}

#[async_test]
async fn bindings_that_do_not_match_fail_the_read_back() {
    let (device, _, pool) = pool_or_skip!();
    let mut encoder = pool.encoder();
    let y = encoder.temp(4);
    encoder.dispatch(&increment(&device), &[Bind::Write(&y)], [1; 3]).unwrap();
    assert!(matches!(encoder.commit_and_read(&y).await, Err(GpuError::Rejected(_))));
}

#[async_test]
async fn an_invalid_buffer_fails_the_read_back_and_a_trim_removes_it() {
    let (_, _, pool) = pool_or_skip!();
    let refused = pool.zeroed(4).unwrap();
    pool.encoder().retain(&refused).unwrap().unwrap().buffer().destroy();
    assert!(matches!(refused.read_async().await, Err(GpuError::Rejected(_))));
    drop(refused);
    pool.trim();
    assert!(pool.check().await.is_ok() && is_all(&pool.zeroed(4).unwrap(), 0.0).await);
}

#[async_test]
async fn a_lost_device_is_an_error() {
    let (device, _, pool) = pool_or_skip!();
    let x = pool.zeroed(4).unwrap();
    assert!(is_all(&x, 0.0).await);
    device.destroy();
    assert_eq!(x.read_async().await, Err(GpuError::DeviceLost));
    assert_eq!(pool.encoder().commit(), Err(GpuError::DeviceLost));
}

#[async_test]
async fn a_read_back_fails_even_if_another_has_taken_its_error() {
    let (device, _, pool) = pool_or_skip!();
    let (encoder, y) = invalid(&device, &pool);
    let own = encoder.commit_and_read(&y);
    let later = y.keep().unwrap().read_async();
    names_the_dispatch(pool.check().await);
    names_the_dispatch(own.await);
    names_the_dispatch(later.await);
    assert_eq!(pool.check().await, Ok(()));
}
