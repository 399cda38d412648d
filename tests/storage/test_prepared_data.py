import sprucfluo_like as sf

from ..support.streams import all_lanes, plain


def test_megatron_and_mds_on_s3(s3, tmp_path):
    import s3fs

    samples = [{"input_ids": list(range(number, 2 * number))} for number in range(1, 20)]
    sf.write_megatron(samples, tmp_path / "text")
    sf.write_mds(samples, tmp_path / "mds", compression="zstd", hashes=["sha1"], size_limit=800)
    s3fs.S3FileSystem(**s3).put(f"{tmp_path}/", "bkt/data/", recursive=True)
    assert all_lanes(sf.load_megatron("s3://bkt/data/", extra_fsspec_args=s3), 2) == samples
    assert all_lanes(sf.load_mds("s3://bkt/data/mds", extra_fsspec_args=s3), 2) == samples
    remote = sf.formats.megatron.GPTDataset("s3://bkt/data/text", seq_length=8, extra_fsspec_args=s3)
    assert plain(list(remote)) == plain(list(sf.formats.megatron.GPTDataset(tmp_path / "text", seq_length=8)))
