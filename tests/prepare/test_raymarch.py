import numpy as np
import pytest

from ocldata.prepare.raymarch import CUBE, CYLINDER, SPHERE, Solid, project_center, render_solids

RED, BLUE = (1.0, 0.0, 0.0), (0.0, 0.0, 1.0)


def test_sphere_projects_to_disc_of_expected_radius():
    sphere = Solid(SPHERE, 0.0, 0.0, 0.7, 0.0, RED, False)
    column, row, depth = project_center(sphere)
    rows, columns = np.nonzero(render_solids([sphere])[1])
    assert (columns.mean() + 0.5, rows.mean() + 0.5) == pytest.approx((column, row), abs=0.5)
    assert np.sqrt(len(rows) / np.pi) == pytest.approx(350 * 0.7 / depth, abs=0.75)


@pytest.mark.parametrize("shape", [SPHERE, CYLINDER, CUBE])
def test_nearer_solid_occludes_farther_solid(shape):
    near, far = Solid(shape, 0.7, -0.6, 0.6, 0.3, RED, False), Solid(CYLINDER, -0.6, 0.5, 0.7, 0.0, BLUE, False)
    near_alone, far_alone = render_solids([near])[1] > 0, render_solids([far])[1] > 0
    image, labels = render_solids([near, far])
    assert (near_alone & far_alone).any()
    assert np.array_equal(labels == 1, near_alone)
    assert np.array_equal(labels == 2, far_alone & ~near_alone)
    assert np.median(image[near_alone & far_alone], axis=0).argmax() == 0
